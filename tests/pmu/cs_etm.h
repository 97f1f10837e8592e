/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The test PMU's stand-in for the CoreSight driver, with overwrite buffers only.
 *
 * A CPU in `raw_cpus` has an ETE and a TRBE of its own. The others have an
 * ETMv4, and share an ETR, which hands its frames to the last of them to stop.
 * A segment is a stay in user space, and gets the live thread ID and time.
 */

#include <linux/pid_namespace.h>
#include <linux/version.h>

#define ETM_BIT_CONTEXT_EL1 BIT_ULL(14)
#define ETM_BIT_CONTEXT_EL2 BIT_ULL(15)
#define ETM_BIT_TIMESTAMP BIT_ULL(28)

#define ETM_SYNC_PERIOD 2048
#define FRAME_BYTES 16
/* Linux 6.1 fixes the trace IDs, and 6.12 reports them with their sinks. */
#define REPORTS_IDS (LINUX_VERSION_CODE >= KERNEL_VERSION(6, 12, 0))

static unsigned long raw_cpus;
module_param(raw_cpus, ulong, 0);
MODULE_PARM_DESC(raw_cpus, "mask of the CPUs that write raw trace, and not frames");

struct unit {
	struct kobject *folder;
	bool has_context;
	unsigned int since_sync;
	unsigned int size;
	u8 packets[sizeof(struct segment) + 64];
};

static DEFINE_PER_CPU(struct unit, units);

static DEFINE_RAW_SPINLOCK(etr_lock);
static struct {
	unsigned int users;
	unsigned long written;
	u8 bytes[64 << 10];
} etr;

static bool is_raw(int cpu)
{
	return raw_cpus & BIT(cpu);
}

static u8 trace_id(int cpu)
{
	return REPORTS_IDS ? 1 + cpu : 0x10 + 2 * cpu;
}

static void put(struct unit *unit, const void *bytes, unsigned int size)
{
	memcpy(unit->packets + unit->size, bytes, size);
	unit->size += size;
}

static void put_timestamp(struct unit *unit, u64 ticks)
{
	int i;

	put(unit, "\x02", 1);
	for (i = 0; i < 8; i++)
		unit->packets[unit->size++] = ticks >> 7 * i | 0x80;
	unit->packets[unit->size++] = ticks >> 56;
}

static void encode(struct unit *unit, const struct segment *segment, u64 config)
{
	bool timed = config & ETM_BIT_TIMESTAMP;
	u32 thread = task_pid_nr(current);
	u64 now = rdtsc();

	unit->size = 0;
	if (unit->since_sync >= ETM_SYNC_PERIOD) {
		put(unit, "\0\0\0\0\0\0\0\0\0\0\0\x80\x01\x01\0", 15);
		unit->since_sync = 0;
	}
	put(unit, segment->bytes, segment->tsc_offset);
	if (unit->has_context) {
		/* A kernel at EL2 has the thread traced as the VMID. */
		put(unit, config & ETM_BIT_CONTEXT_EL2 ? "\x81\x70" : "\x81\xb0", 2);
		put(unit, &thread, sizeof(thread));
	} else {
		put(unit, "\x81\x30", 2);
	}
	/* A stay lasts half a period. */
	if (timed)
		put_timestamp(unit, now - ktime_to_us(period()) * tsc_khz / 2000);
	put(unit, segment->bytes + segment->tsc_offset, segment->size - segment->tsc_offset);
	if (timed)
		put_timestamp(unit, now);
	unit->since_sync += unit->size;
}

/* Each frame begins with the ID, and one that is not full goes on with the ID 0. */
static void write_frame(u8 id, const u8 *data, unsigned int size)
{
	u8 *frame = etr.bytes + etr.written % sizeof(etr.bytes), *flags = frame + FRAME_BYTES - 1;
	unsigned int end = size + 1, i;

	memset(frame, 0, FRAME_BYTES);
	frame[0] = id << 1 | 1;
	memcpy(frame + 1, data, size);
	for (i = 2; i < (end == FRAME_BYTES - 1 ? end : end & ~1); i += 2) {
		*flags |= (frame[i] & 1) << i / 2;
		frame[i] &= ~1;
	}
	if (end < FRAME_BYTES - 1) {
		/* An ID is in an even byte, so it may have to come before the last data. */
		if (end % 2) {
			frame[end] = frame[end - 1];
			*flags |= 1 << end / 2;
		}
		frame[end & ~1] = 1;
	}
	etr.written += FRAME_BYTES;
}

static void write_aux(struct tracer *tracer, struct ring *ring, u8 byte)
{
	unsigned long at = (tracer->handle.head + tracer->written++) % ring->size;

	((u8 *)ring->pages[at >> PAGE_SHIFT])[offset_in_page(at)] = byte;
}

static bool etm_begin(struct tracer *tracer, struct perf_event *event)
{
	if (!begin_output(tracer, event))
		return false;
	if (is_raw(smp_processor_id()))
		perf_aux_output_flag(&tracer->handle, PERF_AUX_FLAG_CORESIGHT_FORMAT_RAW);
	this_cpu_ptr(&units)->since_sync = ETM_SYNC_PERIOD;
	return true;
}

static void etm_end(struct tracer *tracer)
{
	tracer->handle.head += tracer->written;
	perf_aux_output_end(&tracer->handle, tracer->written);
}

static enum hrtimer_restart etm_tick(struct hrtimer *timer)
{
	struct tracer *tracer = container_of(timer, struct tracer, timer);
	struct perf_event *event = tracer->handle.event;
	struct ring *ring = perf_get_aux(&tracer->handle);
	struct unit *unit = this_cpu_ptr(&units);
	const struct segment *segment;
	int cpu = smp_processor_id();
	unsigned int i;

	if (!ring)
		return HRTIMER_NORESTART;
	hrtimer_forward_now(timer, period());
	segment = next_segment(event);
	if (!segment)
		return HRTIMER_RESTART;
	encode(unit, segment, event->attr.config);

	if (!is_raw(cpu)) {
		raw_spin_lock(&etr_lock);
		for (i = 0; i < unit->size; i += FRAME_BYTES - 2)
			write_frame(trace_id(cpu), unit->packets + i,
				    min(unit->size - i, FRAME_BYTES - 2U));
		raw_spin_unlock(&etr_lock);
		return HRTIMER_RESTART;
	}
	for (i = 0; i < unit->size; i++)
		write_aux(tracer, ring, unit->packets[i]);
	/* A TRBE interrupts at the end of its buffer. This one finishes its stay first. */
	if (tracer->handle.head % ring->size + tracer->written >= ring->size) {
		perf_aux_output_flag(&tracer->handle, PERF_AUX_FLAG_COLLISION);
		etm_end(tracer);
		if (!etm_begin(tracer, event))
			return HRTIMER_NORESTART;
	}
	return HRTIMER_RESTART;
}

static int etm_event_init(struct perf_event *event)
{
	u64 known = ETM_BIT_CONTEXT_EL1 | ETM_BIT_CONTEXT_EL2 | ETM_BIT_TIMESTAMP;

	if (event->attr.type != event->pmu->type)
		return -ENOENT;
	return event->attr.config & ~known ? -EINVAL : 0;
}

static void etm_event_start(struct perf_event *event, int flags)
{
	struct tracer *tracer = this_cpu_ptr(&tracers);
	int cpu = smp_processor_id();

	if (!etm_begin(tracer, event))
		return;
	/* The real driver, too, goes by whichever task it interrupts. */
	this_cpu_ptr(&units)->has_context =
		event->attr.config & (ETM_BIT_CONTEXT_EL1 | ETM_BIT_CONTEXT_EL2) &&
		task_active_pid_ns(current) == &init_pid_ns;
#if REPORTS_IDS
	if (!event->hw.config++)
		perf_report_aux_output_id(event, BIT_ULL(56) | (is_raw(cpu) ? 2 + cpu : 1) << 8 |
							 trace_id(cpu));
#endif
	if (!is_raw(cpu)) {
		raw_spin_lock(&etr_lock);
		etr.users++;
		raw_spin_unlock(&etr_lock);
	}
	hrtimer_start(&tracer->timer, period(), HRTIMER_MODE_REL_PINNED_HARD);
}

static void etm_event_stop(struct perf_event *event, int flags)
{
	struct tracer *tracer = this_cpu_ptr(&tracers);
	struct ring *ring = perf_get_aux(&tracer->handle);
	unsigned long i;

	if (event->hw.state == PERF_HES_STOPPED)
		return;
	hrtimer_try_to_cancel(&tracer->timer);
	event->hw.state = PERF_HES_STOPPED;
	if (!is_raw(smp_processor_id())) {
		raw_spin_lock(&etr_lock);
		if (!--etr.users) {
			for (i = etr.written - min(etr.written, sizeof(etr.bytes)); i < etr.written; i++)
				write_aux(tracer, ring, etr.bytes[i % sizeof(etr.bytes)]);
			etr.written = 0;
		}
		raw_spin_unlock(&etr_lock);
	}
	etm_end(tracer);
}

static void *etm_setup_aux(struct perf_event *event, void **pages, int count, bool overwrite)
{
	return overwrite ? test_setup_aux(event, pages, count, true) : NULL;
}

/* The kernel is at EL2. */
static struct attribute *etm_formats[] = {
	TEXT(contextid, "config:15"),
	TEXT(contextid1, "config:14"),
	TEXT(contextid2, "config:15"),
	TEXT(timestamp, "config:28"),
	NULL,
};

static const struct attribute_group *etm_groups[] = {
	&(struct attribute_group){ .name = "format", .attrs = etm_formats },
	NULL,
};

struct unit_file {
	struct kobj_attribute attribute;
	const char *text;
};

static ssize_t show_unit_file(struct kobject *folder, struct kobj_attribute *attribute, char *page)
{
	return sysfs_emit(page, "%s\n", container_of(attribute, struct unit_file, attribute)->text);
}

#define UNIT_FILE(name, text) \
	(&(&(struct unit_file){ __ATTR(name, 0444, show_unit_file, NULL), text })->attribute.attr)
#define FOLDER(folder, ...) \
	(&(struct attribute_group){ .name = folder, .attrs = (struct attribute *[]){ __VA_ARGS__, NULL } })
#define UNIT(idr0, idr1, idr2, devarch)                                                     \
	{                                                                                   \
		FOLDER("trcidr", UNIT_FILE(trcidr0, idr0), UNIT_FILE(trcidr1, idr1),        \
		       UNIT_FILE(trcidr2, idr2), UNIT_FILE(trcidr8, "0x0")),                \
		FOLDER("mgmt", UNIT_FILE(trcdevarch, devarch)),                             \
		FOLDER(NULL, UNIT_FILE(ts_source, "1")), NULL                               \
	}

static const struct attribute_group *etm4_files[] =
	UNIT("0x28000ea1", "0x4100f443", "0x20001088", "0x47744a13");
static const struct attribute_group *ete_files[] =
	UNIT("0x2801cea1", "0x4100fff0", "0xd0001088", "0x47705a13");

static void remove_units(void)
{
	int cpu;

	for_each_possible_cpu(cpu)
		kobject_put(per_cpu(units, cpu).folder);
}

static int register_cs_etm(struct pmu *pmu)
{
	char name[16];
	int error, cpu;

	pmu->attr_groups = etm_groups;
	pmu->event_init = etm_event_init;
	pmu->start = etm_event_start;
	pmu->stop = etm_event_stop;
	pmu->setup_aux = etm_setup_aux;
	pmu->snapshot_aux = NULL;
	error = perf_pmu_register(pmu, "cs_etm", -1);
	if (error)
		return error;
	for_each_online_cpu(cpu) {
		struct kobject *folder;

		snprintf(name, sizeof(name), "cpu%d", cpu);
		folder = per_cpu(units, cpu).folder = kobject_create_and_add(name, &pmu->dev->kobj);
		if (!folder || sysfs_create_groups(folder, is_raw(cpu) ? ete_files : etm4_files)) {
			remove_units();
			perf_pmu_unregister(pmu);
			return -ENOMEM;
		}
	}
	return 0;
}
