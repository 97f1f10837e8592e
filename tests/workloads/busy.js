// Keeps the JIT compilers, the collector and several built-ins busy for two seconds.

const zlib = require('zlib');

/** @param {number} n @returns {number} */
function fibonacci(n) {
  return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2);
}

while (process.cpuUsage().user < 2e6) {
  fibonacci(24);
  const text = JSON.stringify(Array.from({ length: 5000 }, (_, a) => ({ a, b: `${a}` })));
  JSON.parse(text);
  text.match(/\d+/g);
  zlib.deflateSync(text);
  text.split(',').sort();
}
