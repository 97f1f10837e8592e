// SPDX-License-Identifier: GPL-2.0-only
/*
 * A stand-in for a core PMU with LBR, for guests that have no counters.
 *
 * This file is under the GPL, unlike the rest of the project, because the
 * kernel exports its PMU interface to GPL modules only. It is never shipped.
 *
 * A timer makes `cycles` overflow. The branch stack comes from the interrupted
 * task, which keeps what the hardware would hold at a fixed address, as
 * `tests/workloads/descent.c` does. Everything above the driver, the eBPF
 * handler and the writing of records included, is the real kernel.
 */

#include <linux/hrtimer.h>
#include <linux/module.h>
#include <linux/perf_event.h>
#include <linux/uaccess.h>
#include <linux/version.h>
#include <asm/irq_regs.h>

#define DEPTH 32
#define TASK_RING ((void __user *)0x10000000)

/* A slot whose `from` is 0 is clear. */
struct task_ring {
	u64 top;
	struct perf_branch_entry slots[DEPTH];
};

struct counter {
	struct perf_event *event;
	struct hrtimer timer;
	struct task_ring ring;
	u64 stack[2 + 3 * DEPTH];
};

static unsigned long overflow;
module_param(overflow, ulong, 0);
MODULE_PARM_DESC(overflow, "address of perf_event_overflow(), which is not exported");

static bool call_stacks = true;
module_param(call_stacks, bool, 0644);
MODULE_PARM_DESC(call_stacks, "whether there is a call-stack mode, which AMD and Arm lack");

static DEFINE_PER_CPU(struct counter, counters);

/* A cycle takes a nanosecond. */
static u64 period(struct perf_event *event)
{
	u64 period = event->attr.freq ? NSEC_PER_SEC / event->attr.sample_freq :
					event->attr.sample_period;

	return max_t(u64, period, 100 * NSEC_PER_USEC);
}

static struct perf_branch_stack *read_branches(struct counter *counter)
{
	struct perf_branch_stack *stack = (void *)counter->stack;
	struct task_ring *ring = &counter->ring;

	if (!current->mm || copy_from_user_nofault(ring, TASK_RING, sizeof(*ring)))
		memset(ring, 0, sizeof(*ring));
	stack->hw_idx = ring->top % DEPTH;
	for (stack->nr = 0; stack->nr < DEPTH; stack->nr++) {
		struct perf_branch_entry *slot = &ring->slots[(ring->top - stack->nr) % DEPTH];

		if (!slot->from)
			break;
		stack->entries[stack->nr] = *slot;
	}
	return stack;
}

static enum hrtimer_restart tick(struct hrtimer *timer)
{
	typeof(perf_event_overflow) *deliver = (void *)overflow;
	struct counter *counter = container_of(timer, struct counter, timer);
	struct perf_event *event = counter->event;
	struct pt_regs *regs = get_irq_regs();
	struct perf_sample_data data;

	if (!event)
		return HRTIMER_NORESTART;
	hrtimer_forward_now(timer, ns_to_ktime(period(event)));
	if (!regs || event->hw.state)
		return HRTIMER_RESTART;

	perf_sample_data_init(&data, 0, period(event));
	if (has_branch_stack(event)) {
#if LINUX_VERSION_CODE >= KERNEL_VERSION(6, 8, 0)
		perf_sample_save_brstack(&data, event, read_branches(counter), NULL);
#else
		data.br_stack = read_branches(counter);
		data.sample_flags |= PERF_SAMPLE_BRANCH_STACK;
#endif
	}
	if (deliver(event, &data, regs))
		event->hw.state = PERF_HES_STOPPED;
	return HRTIMER_RESTART;
}

static int cycles_init(struct perf_event *event)
{
	if (event->attr.type != PERF_TYPE_HARDWARE ||
	    event->attr.config != PERF_COUNT_HW_CPU_CYCLES)
		return -ENOENT;
	if (!is_sampling_event(event) ||
	    (event->attr.branch_sample_type & PERF_SAMPLE_BRANCH_CALL_STACK && !call_stacks))
		return -EOPNOTSUPP;
	return 0;
}

/* The kernel stops and starts an event at each tick, so these two leave the timer running. */
static void cycles_start(struct perf_event *event, int flags)
{
	event->hw.state = 0;
}

static void cycles_stop(struct perf_event *event, int flags)
{
	event->hw.state = PERF_HES_STOPPED;
}

static int cycles_add(struct perf_event *event, int flags)
{
	struct counter *counter = this_cpu_ptr(&counters);

	if (counter->event)
		return -EAGAIN;
	counter->event = event;
	event->hw.state = flags & PERF_EF_START ? 0 : PERF_HES_STOPPED;
	hrtimer_start(&counter->timer, ns_to_ktime(period(event)), HRTIMER_MODE_REL_PINNED_HARD);
	return 0;
}

static void cycles_del(struct perf_event *event, int flags)
{
	struct counter *counter = this_cpu_ptr(&counters);

	hrtimer_try_to_cancel(&counter->timer);
	counter->event = NULL;
}

static void cycles_read(struct perf_event *event)
{
}

static struct pmu cycles_pmu = {
	.module = THIS_MODULE,
	.task_ctx_nr = perf_hw_context,
	.event_init = cycles_init,
	.add = cycles_add,
	.del = cycles_del,
	.start = cycles_start,
	.stop = cycles_stop,
	.read = cycles_read,
};

static int __init cycles_pmu_init(void)
{
	int cpu;

	for_each_possible_cpu(cpu) {
		struct hrtimer *timer = &per_cpu(counters, cpu).timer;

		hrtimer_init(timer, CLOCK_MONOTONIC, HRTIMER_MODE_REL_PINNED_HARD);
		timer->function = tick;
	}
	/* Generic hardware events go to the PMU of this type. */
	return overflow ? perf_pmu_register(&cycles_pmu, "cpu", PERF_TYPE_RAW) : -EINVAL;
}

static void __exit cycles_pmu_exit(void)
{
	perf_pmu_unregister(&cycles_pmu);
}

module_init(cycles_pmu_init);
module_exit(cycles_pmu_exit);
MODULE_DESCRIPTION("Delivers overflows of cycles with branch stacks");
MODULE_LICENSE("GPL");
