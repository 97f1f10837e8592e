// SPDX-License-Identifier: GPL-2.0-only
/*
 * A stand-in for the Intel PT driver, for guests that have no trace hardware.
 * With cs_etm=1 it stands in for CoreSight, as cs_etm.h describes.
 *
 * This file is under the GPL, unlike the rest of the project, because the
 * kernel exports its PMU interface to GPL modules only. It is never shipped.
 *
 * While an event is active on a CPU, a timer appends one PSB segment of the
 * running task's recorded trace to the AUX ring, stamped with the live TSC.
 * Everything above the driver, AUX sampling included, is the real kernel.
 */

#include <linux/hrtimer.h>
#include <linux/kernel_read_file.h>
#include <linux/module.h>
#include <linux/perf_event.h>
#include <linux/slab.h>
#include <linux/vmalloc.h>
#include <asm/irq_regs.h>

#define MAX_TRACES 8

/* Bits of attr.config, which are those of IA32_RTIT_CTL. */
#define CONFIG_BIT_PT BIT_ULL(0)
#define CONFIG_BIT_TSC BIT_ULL(10)
#define CONFIG_BIT_BRANCH BIT_ULL(13)

#define TSC_PACKET_SIZE 8

/* A piece of trace that decodes by itself. `guest/replay.rs` writes these. */
struct segment {
	u16 size;
	/* Where the TSC packet is. For CoreSight, where the context and the time go in. */
	u16 tsc_offset;
	u8 bytes[508];
};

struct trace {
	struct segment *segments;
	unsigned int count;
	atomic_t next;
};

struct ring {
	void **pages;
	unsigned long size;
	unsigned long head;
	bool overwrite;
};

struct tracer {
	struct perf_output_handle handle;
	struct hrtimer timer;
	/* Bytes written since perf_aux_output_begin(). */
	unsigned long written;
};

static char *comms[MAX_TRACES];
static int trace_count;
module_param_array(comms, charp, &trace_count, 0);
MODULE_PARM_DESC(comms, "tasks to replay, each from /traces/COMM");

static unsigned long copy_aux;
module_param(copy_aux, ulong, 0);
MODULE_PARM_DESC(copy_aux, "address of perf_output_copy_aux(), which is not exported");

static unsigned int period_us = 1000;
module_param(period_us, uint, 0644);
MODULE_PARM_DESC(period_us, "time from one segment to the next");

static bool cs_etm;
module_param(cs_etm, bool, 0);
MODULE_PARM_DESC(cs_etm, "register as cs_etm, and not as intel_pt");

static struct trace traces[MAX_TRACES];
static DEFINE_PER_CPU(struct tracer, tracers);

static ktime_t period(void)
{
	return ns_to_ktime((u64)max(period_us, 100U) * NSEC_PER_USEC);
}

static const struct segment *next_segment(struct perf_event *event)
{
	struct pt_regs *regs = get_irq_regs();
	int i;

	if (!regs || !user_mode(regs) || event->attr.exclude_user)
		return NULL;
	for (i = 0; i < trace_count; i++) {
		struct trace *trace = &traces[i];

		if (!strcmp(current->comm, comms[i]))
			return &trace->segments[(u32)atomic_fetch_inc(&trace->next) % trace->count];
	}
	return NULL;
}

static void append(struct ring *ring, const struct segment *segment, bool timed)
{
	/* A TSC packet is 0x19 and 56 bits. Without one, its place is PAD packets. */
	u64 packet = timed ? rdtsc() << 8 | 0x19 : 0;
	unsigned int i;

	for (i = 0; i < segment->size; i++) {
		unsigned int in_packet = i - segment->tsc_offset;
		u8 *page = ring->pages[ring->head >> PAGE_SHIFT];

		page[offset_in_page(ring->head)] =
			in_packet < TSC_PACKET_SIZE ? packet >> 8 * in_packet : segment->bytes[i];
		ring->head = (ring->head + 1) % ring->size;
	}
}

static bool begin_output(struct tracer *tracer, struct perf_event *event)
{
	struct ring *ring = perf_aux_output_begin(&tracer->handle, event);

	event->hw.state = ring ? 0 : PERF_HES_STOPPED;
	tracer->written = 0;
	if (ring && !ring->overwrite)
		ring->head = tracer->handle.head % ring->size;
	return ring;
}

static void end_output(struct tracer *tracer)
{
	struct ring *ring = perf_get_aux(&tracer->handle);

	if (!ring)
		return;
	/* The real driver reports an overwrite ring whole, with its write position. */
	if (ring->overwrite) {
		tracer->handle.head = ring->head;
		tracer->written = ring->size;
	}
	perf_aux_output_end(&tracer->handle, tracer->written);
}

static enum hrtimer_restart tick(struct hrtimer *timer)
{
	struct tracer *tracer = container_of(timer, struct tracer, timer);
	struct perf_output_handle *handle = &tracer->handle;
	struct perf_event *event = handle->event;
	struct ring *ring = perf_get_aux(handle);
	const struct segment *segment;

	if (!ring)
		return HRTIMER_NORESTART;
	hrtimer_forward_now(timer, period());

	segment = next_segment(event);
	if (!segment)
		return HRTIMER_RESTART;

	if (!ring->overwrite && tracer->written + segment->size > handle->size) {
		/* The kernel disables the event, until the reader has made room. */
		perf_aux_output_flag(handle, PERF_AUX_FLAG_TRUNCATED);
		end_output(tracer);
		event->hw.state = PERF_HES_STOPPED;
		return HRTIMER_NORESTART;
	}
	append(ring, segment, event->attr.config & CONFIG_BIT_TSC);
	tracer->written += segment->size;

	if (!ring->overwrite && handle->head + tracer->written >= handle->wakeup) {
		end_output(tracer);
		if (!begin_output(tracer, event))
			return HRTIMER_NORESTART;
	}
	return HRTIMER_RESTART;
}

static int test_event_init(struct perf_event *event)
{
	u64 config = event->attr.config;

	if (event->attr.type != event->pmu->type)
		return -ENOENT;
	/* Refuse what a recorded trace cannot honour, rather than ignore it. */
	if (config & ~(CONFIG_BIT_PT | CONFIG_BIT_TSC | CONFIG_BIT_BRANCH))
		return -EINVAL;
	/* Without `pt` branches are implied, and `branch` is an error. With it, they are opt-in. */
	if (!(config & CONFIG_BIT_PT) != !(config & CONFIG_BIT_BRANCH))
		return -EINVAL;
	return 0;
}

static void test_event_start(struct perf_event *event, int flags)
{
	struct tracer *tracer = this_cpu_ptr(&tracers);

	if (!begin_output(tracer, event))
		return;
	/* What perf_event_itrace_started() does: ITRACE_START is sent once. */
	event->attach_state |= PERF_ATTACH_ITRACE;
	hrtimer_start(&tracer->timer, period(), HRTIMER_MODE_REL_PINNED_HARD);
}

static void test_event_stop(struct perf_event *event, int flags)
{
	struct tracer *tracer = this_cpu_ptr(&tracers);

	if (event->hw.state == PERF_HES_STOPPED)
		return;
	hrtimer_try_to_cancel(&tracer->timer);
	event->hw.state = PERF_HES_STOPPED;
	if (flags & PERF_EF_UPDATE)
		end_output(tracer);
}

static int test_event_add(struct perf_event *event, int flags)
{
	if (this_cpu_ptr(&tracers)->handle.event)
		return -EBUSY;
	event->hw.state = PERF_HES_STOPPED;
	if (!(flags & PERF_EF_START))
		return 0;
	event->pmu->start(event, 0);
	return event->hw.state == PERF_HES_STOPPED ? -EINVAL : 0;
}

static void test_event_del(struct perf_event *event, int flags)
{
	event->pmu->stop(event, PERF_EF_UPDATE);
}

static void test_event_read(struct perf_event *event)
{
}

static void *test_setup_aux(struct perf_event *event, void **pages, int count, bool overwrite)
{
	struct ring *ring = kzalloc(sizeof(*ring), GFP_KERNEL);

	if (ring) {
		ring->pages = pages;
		ring->size = (unsigned long)count << PAGE_SHIFT;
		ring->overwrite = overwrite;
	}
	return ring;
}

static void test_free_aux(void *ring)
{
	kfree(ring);
}

static long test_snapshot_aux(struct perf_event *event, struct perf_output_handle *sample,
			      unsigned long size)
{
	typeof(perf_output_copy_aux) *copy = (void *)copy_aux;
	struct perf_output_handle *handle = &this_cpu_ptr(&tracers)->handle;
	struct ring *ring = perf_get_aux(handle);

	/* The real driver warns in both cases too. */
	if (WARN_ON_ONCE(!ring) || WARN_ON_ONCE(!ring->overwrite))
		return 0;
	return copy(handle, sample, (ring->head + ring->size - size) % ring->size, ring->head);
}

static ssize_t show_text(struct device *device, struct device_attribute *attribute, char *page)
{
	return sysfs_emit(page, "%s\n",
			  (char *)container_of(attribute, struct dev_ext_attribute, attr)->var);
}

#define TEXT(name, text) \
	(&(&(struct dev_ext_attribute){ __ATTR(name, 0444, show_text, NULL), text })->attr.attr)

static struct attribute *formats[] = {
	TEXT(pt, "config:0"),
	TEXT(cyc, "config:1"),
	TEXT(mtc, "config:9"),
	TEXT(tsc, "config:10"),
	TEXT(noretcomp, "config:11"),
	TEXT(branch, "config:13"),
	TEXT(mtc_period, "config:14-17"),
	TEXT(cyc_thresh, "config:19-22"),
	TEXT(psb_period, "config:24-27"),
	NULL,
};

/* Those of the first processors with PT: no timing but TSC, and one PSB period. */
static struct attribute *capabilities[] = {
	TEXT(cr3_filtering, "0"),
	TEXT(cycle_thresholds, "0"),
	TEXT(ip_filtering, "0"),
	TEXT(mtc, "0"),
	TEXT(mtc_periods, "0"),
	TEXT(num_address_ranges, "0"),
	TEXT(payloads_lip, "0"),
	TEXT(psb_cyc, "0"),
	TEXT(psb_periods, "0"),
	TEXT(single_range_output, "1"),
	TEXT(topa_multiple_entries, "1"),
	TEXT(topa_output, "1"),
	NULL,
};

static const struct attribute_group *groups[] = {
	&(struct attribute_group){ .name = "format", .attrs = formats },
	&(struct attribute_group){ .name = "caps", .attrs = capabilities },
	NULL,
};

static struct pmu test_pmu = {
	.module = THIS_MODULE,
	.attr_groups = groups,
	.capabilities = PERF_PMU_CAP_EXCLUSIVE | PERF_PMU_CAP_ITRACE,
	.task_ctx_nr = perf_sw_context,
	.event_init = test_event_init,
	.add = test_event_add,
	.del = test_event_del,
	.start = test_event_start,
	.stop = test_event_stop,
	.read = test_event_read,
	.setup_aux = test_setup_aux,
	.free_aux = test_free_aux,
	.snapshot_aux = test_snapshot_aux,
};

#include "cs_etm.h"

static int load_trace(struct trace *trace, const char *comm)
{
	char path[sizeof("/traces/") + TASK_COMM_LEN];
	unsigned int i;
	ssize_t size;

	snprintf(path, sizeof(path), "/traces/%s", comm);
	size = kernel_read_file_from_path(path, 0, (void **)&trace->segments, INT_MAX, NULL,
					  READING_FIRMWARE);
	if (size < 0)
		return size;
	trace->count = size / sizeof(struct segment);
	for (i = 0; i < trace->count; i++)
		if (trace->segments[i].size > sizeof_field(struct segment, bytes))
			return -EINVAL;
	return trace->count ? 0 : -EINVAL;
}

static void free_traces(void)
{
	int i;

	for (i = 0; i < trace_count; i++)
		vfree(traces[i].segments);
}

static int __init test_pmu_init(void)
{
	int error = copy_aux || cs_etm ? 0 : -EINVAL;
	int i;

	for_each_possible_cpu(i) {
		struct hrtimer *timer = &per_cpu(tracers, i).timer;

		hrtimer_init(timer, CLOCK_MONOTONIC, HRTIMER_MODE_REL_PINNED_HARD);
		timer->function = cs_etm ? etm_tick : tick;
	}
	for (i = 0; i < trace_count && !error; i++)
		error = load_trace(&traces[i], comms[i]);
	if (!error)
		error = cs_etm ? register_cs_etm(&test_pmu) :
				 perf_pmu_register(&test_pmu, "intel_pt", -1);
	if (error)
		free_traces();
	return error;
}

static void __exit test_pmu_exit(void)
{
	remove_units();
	perf_pmu_unregister(&test_pmu);
	free_traces();
}

module_init(test_pmu_init);
module_exit(test_pmu_exit);
MODULE_DESCRIPTION("Replays recorded Intel PT or CoreSight through the AUX path");
MODULE_LICENSE("GPL");
