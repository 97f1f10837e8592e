// SPDX-License-Identifier: GPL-2.0-only
/*
 * A stand-in for the Arm SPE driver, for x86 guests. Like test_pmu.c it is
 * under the GPL, and never shipped.
 *
 * Each of two CPUs has a PMU of its own, as each kind of core does. While an
 * event is active, a timer appends a record of the interrupted address, stamped
 * with the TSC. What the operation was is taken from a table, in turns. As in
 * the real driver, records are published only when the event stops or reaches
 * the watermark, and a full buffer disables the event.
 */

#include <linux/hrtimer.h>
#include <linux/module.h>
#include <linux/perf_event.h>
#include <asm/irq_regs.h>

#define CPUS 2
#define RECORD_SIZE 64

/* Bits of attr.config. */
#define TS_ENABLE BIT_ULL(0)
#define LOAD_FILTER BIT_ULL(33)

static const struct operation {
	u8 class;
	u16 events;
	u16 latency;
} operations[] = {
	{ 1, 0x33e, 300 }, /* A load that misses both caches and the TLB */
	{ 2, 0x082, 20 },  /* A mispredicted branch */
	{ 1, 0x016, 4 },   /* A load that hits */
	{ 2, 0x002, 1 },   /* A predicted branch */
};

struct sampler {
	struct pmu pmu;
	struct perf_output_handle handle;
	struct hrtimer timer;
	/* Bytes written since perf_aux_output_begin(). */
	unsigned long written;
	unsigned int turn;
};

static unsigned int period_us = 1500;
module_param(period_us, uint, 0644);
MODULE_PARM_DESC(period_us, "time from one record to the next");

static int flood = -1;
module_param(flood, int, 0644);
MODULE_PARM_DESC(flood, "a CPU whose buffer is to be filled with padding, once");

static struct sampler samplers[CPUS];

static struct sampler *sampler_of(struct perf_event *event)
{
	return container_of(event->pmu, struct sampler, pmu);
}

static ktime_t period(void)
{
	return ns_to_ktime((u64)max(period_us, 100U) * NSEC_PER_USEC);
}

static bool begin_output(struct sampler *sampler, struct perf_event *event)
{
	bool began = perf_aux_output_begin(&sampler->handle, event);

	event->hw.state = began ? 0 : PERF_HES_STOPPED;
	sampler->written = 0;
	return began;
}

/* The next RECORD_SIZE bytes of the buffer, as padding. They are within one page. */
static u8 *reserve(struct sampler *sampler)
{
	struct perf_output_handle *handle = &sampler->handle;
	void **pages = perf_get_aux(handle);
	unsigned long at = (handle->head + sampler->written) % handle->event->hw.config;

	sampler->written += RECORD_SIZE;
	return memset(pages[at >> PAGE_SHIFT] + offset_in_page(at), 0, RECORD_SIZE);
}

static u8 *packet(u8 *at, u8 header, u64 payload)
{
	unsigned int size = 1 << (header >> 4 & 3);

	*at++ = header;
	memcpy(at, &payload, size);
	return at + size;
}

static void append(struct sampler *sampler, const struct operation *operation, struct pt_regs *regs)
{
	u64 level = user_mode(regs) ? 0 : 2;
	u8 *record = reserve(sampler), *at = record;

	at = packet(at, 0xb0, BIT_ULL(63) | level << 61 | (regs->ip & GENMASK_ULL(55, 0)));
	at = packet(at, 0x48 | operation->class, 0);
	at = packet(at, 0x52, operation->events);
	at = packet(at, 0x98, operation->latency);
	if (sampler->handle.event->attr.config & TS_ENABLE)
		packet(record + RECORD_SIZE - 9, 0x71, rdtsc());
	else
		record[RECORD_SIZE - 1] = 0x01;
}

static enum hrtimer_restart tick(struct hrtimer *timer)
{
	struct sampler *sampler = container_of(timer, struct sampler, timer);
	const struct operation *operation = &operations[sampler->turn++ % ARRAY_SIZE(operations)];
	struct perf_output_handle *handle = &sampler->handle;
	struct perf_event *event = handle->event;
	struct pt_regs *regs = get_irq_regs();

	if (!event)
		return HRTIMER_NORESTART;
	hrtimer_forward_now(timer, period());
	if (!regs || (user_mode(regs) ? event->attr.exclude_user : event->attr.exclude_kernel))
		return HRTIMER_RESTART;
	if (operation->latency < event->attr.config2 ||
	    (event->attr.config & LOAD_FILTER && operation->class != 1))
		return HRTIMER_RESTART;

	if (cmpxchg(&flood, event->cpu, -1) == event->cpu)
		while (sampler->written + RECORD_SIZE <= handle->size)
			reserve(sampler);
	if (sampler->written + RECORD_SIZE > handle->size) {
		perf_aux_output_flag(handle, PERF_AUX_FLAG_TRUNCATED);
		perf_aux_output_end(handle, sampler->written);
		event->hw.state = PERF_HES_STOPPED;
		return HRTIMER_NORESTART;
	}
	append(sampler, operation, regs);

	if (handle->head + sampler->written >= handle->wakeup) {
		perf_aux_output_end(handle, sampler->written);
		if (!begin_output(sampler, event))
			return HRTIMER_NORESTART;
	}
	return HRTIMER_RESTART;
}

static int spe_event_init(struct perf_event *event)
{
	if (event->attr.type != event->pmu->type || event->cpu != sampler_of(event) - samplers)
		return -ENOENT;
	if (event->attr.config1 || event->attr.exclude_idle)
		return -EOPNOTSUPP;
	return event->attr.freq ? -EINVAL : 0;
}

static void spe_event_start(struct perf_event *event, int flags)
{
	if (begin_output(sampler_of(event), event))
		hrtimer_start(&sampler_of(event)->timer, period(), HRTIMER_MODE_REL_PINNED_HARD);
}

static void spe_event_stop(struct perf_event *event, int flags)
{
	struct sampler *sampler = sampler_of(event);

	if (event->hw.state == PERF_HES_STOPPED)
		return;
	hrtimer_try_to_cancel(&sampler->timer);
	event->hw.state = PERF_HES_STOPPED;
	perf_aux_output_end(&sampler->handle, sampler->written);
}

static int spe_event_add(struct perf_event *event, int flags)
{
	event->hw.state = PERF_HES_STOPPED;
	if (!(flags & PERF_EF_START))
		return 0;
	spe_event_start(event, 0);
	return event->hw.state == PERF_HES_STOPPED ? -EINVAL : 0;
}

static void spe_event_read(struct perf_event *event)
{
}

static void *spe_setup_aux(struct perf_event *event, void **pages, int count, bool overwrite)
{
	event->hw.config = (u64)count << PAGE_SHIFT;
	return overwrite ? NULL : pages;
}

static void spe_free_aux(void *pages)
{
}

static ssize_t show_text(struct device *device, struct device_attribute *attribute, char *page)
{
	return sysfs_emit(page, "%s\n",
			  (char *)container_of(attribute, struct dev_ext_attribute, attr)->var);
}

#define TEXT(name, text) \
	(&(&(struct dev_ext_attribute){ __ATTR(name, 0444, show_text, NULL), text })->attr.attr)

static struct attribute *formats[] = {
	TEXT(ts_enable, "config:0"),
	TEXT(jitter, "config:16"),
	TEXT(load_filter, "config:33"),
	TEXT(event_filter, "config1:0-63"),
	TEXT(min_latency, "config2:0-11"),
	NULL,
};

static struct attribute *capabilities[] = { TEXT(min_interval, "1024"), NULL };

#define GROUPS(cpu)                                                                            \
	{                                                                                      \
		&(struct attribute_group){ .name = "format", .attrs = formats },               \
		&(struct attribute_group){ .name = "caps", .attrs = capabilities },            \
		&(struct attribute_group){ .attrs = (struct attribute *[]){ TEXT(cpumask, cpu), NULL } }, \
	}

static const struct attribute_group *groups[CPUS][4] = { GROUPS("0"), GROUPS("1") };

static int __init spe_pmu_init(void)
{
	static const char *const names[CPUS] = { "arm_spe_0", "arm_spe_1" };
	int cpu, error = 0;

	for (cpu = 0; cpu < CPUS && !error; cpu++) {
		struct sampler *sampler = &samplers[cpu];

		hrtimer_init(&sampler->timer, CLOCK_MONOTONIC, HRTIMER_MODE_REL_PINNED_HARD);
		sampler->timer.function = tick;
		sampler->pmu = (struct pmu){
			.module = THIS_MODULE,
			.attr_groups = groups[cpu],
			.capabilities = PERF_PMU_CAP_EXCLUSIVE | PERF_PMU_CAP_ITRACE,
			.task_ctx_nr = perf_sw_context,
			.event_init = spe_event_init,
			.add = spe_event_add,
			.del = spe_event_stop,
			.start = spe_event_start,
			.stop = spe_event_stop,
			.read = spe_event_read,
			.setup_aux = spe_setup_aux,
			.free_aux = spe_free_aux,
		};
		error = perf_pmu_register(&sampler->pmu, names[cpu], -1);
		if (error && cpu)
			perf_pmu_unregister(&samplers[0].pmu);
	}
	return error;
}

module_init(spe_pmu_init);
MODULE_DESCRIPTION("Writes made-up Arm SPE records through the AUX path");
MODULE_LICENSE("GPL");
