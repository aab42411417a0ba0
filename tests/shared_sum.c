/* An all-reduce between processes, as a custom call that XLA:CPU makes while it runs a graph. See process_layout.py. */

#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

enum { MOST_CORES = 16, WORDS = 1 << 16, LOGGED = 1 << 16 };

typedef struct {
    atomic_long arrivals;
    int32_t executed[MOST_CORES];
    int32_t sizes[MOST_CORES][LOGGED]; /* of the collectives that each core has executed */
    int32_t words[MOST_CORES][WORDS];
} Shared;

static Shared *shared;
static int rank, cores;
static long meetings;

long shared_bytes(void) { return sizeof(Shared); }

void join(Shared *memory, int my_rank, int all_cores) { shared = memory, rank = my_rank, cores = all_cores; }

int executed(void) { return shared->executed[rank]; }

int executed_size(int i) { return shared->sizes[rank][i % LOGGED]; }

/* As on a TPU, a core that runs a collective alone waits for ever. */
static void meet(void) {
    atomic_fetch_add(&shared->arrivals, 1);
    meetings += cores;
    while (atomic_load(&shared->arrivals) < meetings) usleep(200);
}

/* The operands are a header, of the number of words and whether they are floats, and the words. */
void shared_sum(int32_t *out, const int32_t **operands) {
    const int32_t count = operands[0][0], floats = operands[0][1];
    shared->sizes[rank][shared->executed[rank]++ % LOGGED] = count;
    for (long start = 0; start < count; start += WORDS) {
        const long n = count - start < WORDS ? count - start : WORDS;
        memcpy(shared->words[rank], operands[1] + start, n * sizeof(int32_t));
        meet();
        for (long i = 0; i < n; i++) {
            union { int32_t whole; float real; } total = {0}, part;
            for (int core = 0; core < cores; core++) {
                part.whole = shared->words[core][i];
                if (floats) total.real += part.real;
                else total.whole += part.whole;
            }
            out[start + i] = total.whole;
        }
        meet();
    }
}
