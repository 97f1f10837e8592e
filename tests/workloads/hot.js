// Spins in a known stack for as many milliseconds of CPU time as its argument says.

/** @param {number} seed @returns {number} */
function hotInner(seed) {
  for (let turn = 0; turn < 200000; turn++) seed = (seed * 31 + (seed >>> 7)) | 0;
  return seed;
}

/** @param {number} seed @returns {number} */
function hotOuter(seed) {
  return hotInner(seed) + 1;
}

console.log('ready');
const start = process.cpuUsage();
for (let seed = 1; process.cpuUsage(start).user < 1000 * Number(process.argv[2]); ) seed = hotOuter(seed);
