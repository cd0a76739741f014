/* The log of a traced step, on the CPU and on GPUs alike.
 *
 * Between traces it remembers the module and shape of large blocks alone. A trace opens with those, so one
 * that begins half way up a new peak still explains it.
 */
#ifndef MEMVIEWER_STEP_LOG_H
#define MEMVIEWER_STEP_LOG_H

#include "hook.h"

/* As in recorder/format/traced.py. */
enum { STEP_ALLOC = 1, STEP_FREE, STEP_OLDER, STEP_NODE, STEP_ENTER, STEP_INPUT, STEP_ROLE, STEP_FAILED = 11 };
enum { GRAD_ENABLED = 1, AUTOCAST_ENABLED = 2, IN_BACKWARD = 4, IN_OPTIMIZER = 8, IN_MODULE_CALL = 16 };
enum { IS_MAPPING = 32 };

/* Laid out as a row of the journal. */
typedef struct __attribute__((packed)) {
    uint64_t address;
    int64_t size, requested, level, sequence;
    int32_t step; /* the clock, until it is drained */
    int32_t call, thread, module;
    uint32_t stack;
    uint32_t device, shape, operation, kernel, node; /* texts */
    int8_t kind, role, flags, item_bytes;
} StepEvent;

typedef struct {
    bool open;
    bool tracing;      /* may be read without the lock, through `step_log_is_tracing` */
    uint32_t trace;    /* counts them */
    StepEvent *events; /* NULL from `step_log_finish` until the next trace */
    size_t room, first, count;
    size_t left;   /* events until this trace stops itself */
    size_t logged; /* in this trace */
    /* What begins a trace. Both are off while there is one. */
    double rise;     /* memory this many times the highest that was traced, unless 0 */
    bool on_novelty; /* a module that no trace has seen in this grad mode */
    size_t allowance;
    uint32_t finished_at; /* the clock when the last trace was finished */
    /* Torch's mappings of files and of shared memory count towards the CPU's level, as in its profiler. */
    uint64_t mapped_bytes;
    uint64_t cpu_peak, unmapped_peak; /* with and without them, since Python last asked */
    bool reserved_changed;            /* on any GPU, since the same */
} StepLog;

/* As the caching allocator reported them with its last block. It does not report emptying its cache. */
typedef struct {
    long long allocated, reserved, peak, peak_reserved;
} GpuLevels;

/* Read and write these only under the hook's lock, which all functions but the first two need. */
extern StepLog step_log;
extern GpuLevels gpu_levels[MOST_DEVICES];

bool step_log_open(void);
void step_log_close(void);

static inline bool step_log_is_tracing(void) { return __atomic_load_n(&step_log.tracing, __ATOMIC_RELAXED); }

/* Whether the log can have no interest in the end of a CPU block. Most are such, and it saves a lookup. */
static inline bool step_log_ignores(const Entry *block) {
    return !step_log.events && block->size < SMALL_BYTES && block->clock > step_log.finished_at;
}

bool step_log_begin(size_t allowance);
void step_log_stop(void);
/* Frames may no longer be read. The open trace can still be drained. */
void step_log_stop_for_good(void);
/* Drops the events that were not drained. */
void step_log_finish(void);

StepEvent step_event(int8_t kind);
void step_log_add(const StepEvent *event);

/* `level` is the allocator's bytes afterwards. `stack` may be 0. */
void step_log_alloc(int device, uint64_t address, uint64_t size, uint64_t level, uint32_t stack);
void step_log_free(int device, uint64_t address, uint64_t size, uint64_t level);

/* The start of the mapping that holds an address, or 0. */
uint64_t step_log_mapping_at(uint64_t address);

/* Say what a live block holds, and for which module. False if no allocator that we follow made it.
 * A GPU's block that is not remembered is taken on trust, if `size` is given. */
bool step_log_assign(int device, uint64_t address, int64_t size, int8_t role, uint32_t module);

#endif
