/* How a team of threads shares the cores, and the work. */
#include <sched.h>

#define MOST_NODES 64

/* Keeps the threads on separate cores, without binding them.
 *
 * On a nearly full host, Linux may wake two of them on one core and leave them there while another
 * core idles. At every barrier one then spins out its time while the other waits to run, and a
 * layer takes twenty times as long. Binding would instead collide with other ranks on the host.
 */
typedef struct {
    char taken[CPU_SETSIZE];
} Cores;

/* Every thread calls this as the team starts. The second to arrive on a core moves off it. */
static void take_a_core(Cores *cores) {
    const int own = sched_getcpu();
    if (own < 0 || own >= CPU_SETSIZE) return;
    if (!__atomic_exchange_n(&cores->taken[own], 1, __ATOMIC_RELAXED)) return;
    cpu_set_t allowed, others;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return;
    others = allowed;
    for (int core = 0; core < CPU_SETSIZE; core++)
        if (__atomic_load_n(&cores->taken[core], __ATOMIC_RELAXED)) CPU_CLR(core, &others);
    if (CPU_COUNT(&others) && !sched_setaffinity(0, sizeof others, &others))
        sched_setaffinity(0, sizeof allowed, &allowed);
}

/* As numa.py lays them out, each node's memory has an equal share of every matrix's rows. */
static int64_t nodes = 1;
static uint8_t node_of_core[CPU_SETSIZE];

void set_nodes(const uint8_t *of_core, int64_t cores, int64_t count) {
    nodes = count;
    memcpy(node_of_core, of_core, MIN(cores, CPU_SETSIZE));
}

int64_t own_node(void) {
    const int core = nodes > 1 ? sched_getcpu() : -1;
    return core >= 0 && core < CPU_SETSIZE ? node_of_core[core] : 0;
}

/* How many blocks of each node's share are taken. It starts as zeros. */
typedef struct {
    struct { _Alignas(64) int64_t taken; } node[MOST_NODES];
} Claims;

/* A thread's place in the work, which starts as zeros but for `home`, its node. */
typedef struct {
    int64_t home, finished_nodes, at, end;
    int64_t group, first, count; /* the blocks to do now */
} Run;

/* Gives a thread its next blocks, of `groups` matrices with `blocks` each, or returns 0. It claims
 * long runs at first, which memory serves best, and short ones at the end, so that all finish
 * together. It reads another node's memory only once all of its own node's blocks are taken. */
int next_run(Claims *claims, Run *run, int64_t groups, int64_t blocks, int64_t threads) {
    for (; run->finished_nodes < nodes; run->finished_nodes++) {
        const int64_t node = (run->home + run->finished_nodes) % nodes, first = node * blocks / nodes;
        const int64_t share = (node + 1) * blocks / nodes - first, all = groups * share;
        if (run->at >= run->end) {
            int64_t *taken = &claims->node[node].taken;
            const int64_t left = all - __atomic_load_n(taken, __ATOMIC_RELAXED);
            const int64_t length = MAX(left / (2 * threads), 1);
            run->at = __atomic_fetch_add(taken, length, __ATOMIC_RELAXED);
            run->end = MIN(run->at + length, all);
            if (run->at >= all) continue;
        }
        run->group = run->at / share;
        run->first = first + run->at % share;
        run->count = MIN(run->end, (run->group + 1) * share) - run->at;
        run->at += run->count;
        return 1;
    }
    return 0;
}
