/** Spins in a known stack for as many milliseconds of CPU time as its argument says. */
public class Hot {
    static long inner(long seed) {
        for (int turn = 0; turn < 200_000; turn++) seed = seed * 31 + (seed >>> 7);
        return seed;
    }

    static long outer(long seed) {
        return inner(seed) + 1;
    }

    public static void main(String[] arguments) {
        var clock = java.lang.management.ManagementFactory.getThreadMXBean();
        long end = clock.getCurrentThreadCpuTime() + Long.parseLong(arguments[0]) * 1_000_000;
        System.out.println("ready");
        for (long seed = 1; clock.getCurrentThreadCpuTime() < end || seed == 0; ) seed = outer(seed);
    }
}
