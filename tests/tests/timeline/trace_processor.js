// @ts-check
// trace_processor.js FOLDER: runs the WebAssembly build of Perfetto's trace processor that is in
// FOLDER. Standard input has its RPC requests, and standard output gets the replies.
const fs = require("fs");
const path = require("path");
const vm = require("vm");

/** @param {string} name */
const read = (name) => fs.readFileSync(path.join(process.argv[2], name));

// The bundle is built for a web worker, so it gets the little that it needs of one.
const worker = {
  location: { href: "" },
  /** @type {(event: {data: unknown}) => void} */
  onmessage() {},
};
const port = {
  /** @type {(event: {data: Uint8Array}) => void} */
  onmessage() {},
  /** @param {Uint8Array} reply */
  postMessage: (reply) => process.stdout.write(reply),
};
const scope = vm.createContext({
  self: worker,
  WorkerGlobalScope: class {},
  XMLHttpRequest: class {
    /** @type {(method: string, name: string) => void} */
    open = (_, name) => Object.assign(this, { response: read(name) });
    send() {}
  },
  console: new console.Console(process.stderr),
  crypto: require("crypto").webcrypto,
  ...{ performance, setTimeout, TextDecoder, Uint8Array, URL },
});
vm.runInContext(read("engine_bundle.js").toString(), scope);

process.once("beforeExit", () => {
  worker.onmessage({ data: port });
  port.onmessage({ data: new Uint8Array(fs.readFileSync(0)) });
});
