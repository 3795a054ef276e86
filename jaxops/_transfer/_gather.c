// Lay buffers and runs of files end to end in staging memory, on threads that never need the GIL.
//
// Two things here are out of Python's reach. Threads start and end without queueing for the GIL.
// And stores go past the cache, since the link is slow to read lines that a core still holds.

#include <pyconfig.h>
#ifndef Py_GIL_DISABLED  // A free-threaded Python has no stable ABI, and builds its own module.
#define Py_LIMITED_API 0x030B0000
#endif
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <string.h>
#include <time.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "_extent.h"
#include "_strided.h"

#if !defined(__linux__) || __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Only uploads to an NVIDIA GPU on Linux use this module. jaxops installs without it."
#endif

enum { LINE = 64, PAGE = 4096, CHUNK = 256 * 1024 };
enum { FILE_CHUNK = 8 * CHUNK, FILE_CHUNKS_BETWEEN_SIGNALS = 4 };

// The page cache is read fastest by a thread on each core, and a disk by many long reads at once.
// A read that takes longer than this for each byte is taken to have waited for the disk.
enum { SLOW_NANOSECONDS = 4, MOST_READERS = 16, DISK_CHUNK = 16 * FILE_CHUNK };

typedef struct {
    Py_buffer buffer;  // Its `obj` is NULL if the source is `extent`.
    Extent extent;
    Py_ssize_t room;  // The bytes that it takes in the target, whose elements may be narrower.
} Source;

typedef struct Fill {
    struct Fill *next;      // In `queue`.
    atomic_size_t claimed;  // The bytes that some thread has taken on.
    atomic_int helpers;     // The threads that are working on it, beside its owner.
    atomic_int has_failed;  // Whether a file could not be read, or a number did not fit.
    int keeps_gil, reads_files;
    Py_buffer target;
    Py_ssize_t count;
    Source sources[];
} Fill;

static Fill *queue;  // Oldest first.
static atomic_int threads;
static atomic_flag locked = ATOMIC_FLAG_INIT;  // Guards those two.
static sem_t summons;

// Not a mutex: a thread that sleeps on one takes far longer to wake than this is held.
static void lock(void) {
    while (atomic_flag_test_and_set(&locked)) sched_yield();
}

static void unlock(void) { atomic_flag_clear(&locked); }

static void copy_past_cache(char *to, const char *from, size_t nbytes) {
#ifdef __SSE2__
    if (nbytes >= PAGE) {
        size_t done = -(uintptr_t)to % LINE;
        memcpy(to, from, done);
        for (; done + LINE <= nbytes; done += LINE) {
            _mm_prefetch(from + done + PAGE, _MM_HINT_T1);  // The hardware stops at a page's end.
            for (size_t at = done; at < done + LINE; at += sizeof(__m128i))
                _mm_stream_si128((void *)(to + at), _mm_loadu_si128((const void *)(from + at)));
        }
        to += done, from += done, nbytes -= done;
    }
#endif
    memcpy(to, from, nbytes);
}

// Copy the part of `source` that fills `nbytes`, from the byte `offset` of its room on.
static void copy_part(char *to, const Py_buffer *source, size_t offset, size_t nbytes,
                      Py_ssize_t size) {
    if (source->itemsize == size && PyBuffer_IsContiguous(source, 'C')) {
        copy_past_cache(to, (char *)source->buf + offset, nbytes);
    } else {
        // Scattered stores are quick only in the cache.
        copy_strided(scratch, source, offset / size, nbytes / size, size);
        copy_past_cache(to, scratch, nbytes);
    }
}

static void *serve(void *argument);

// Set up to `helpers` threads to work. Where the system gives no more, the owner does their share.
static void summon(int helpers, int most_threads) {
    lock();
    for (pthread_t id; threads < most_threads && !pthread_create(&id, NULL, serve, NULL);) threads++;
    helpers = Py_MIN(helpers, threads);
    unlock();
    while (helpers-- > 0) sem_post(&summons);
}

static long long nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

// After a read of `nbytes` that began at `start`: the length of this thread's next one.
static size_t pace(long long start, size_t nbytes) {
    if (nanoseconds() - start < SLOW_NANOSECONDS * (long long)nbytes) return FILE_CHUNK;
    int unanswered;
    if (!sem_getvalue(&summons, &unanswered) && unanswered <= 0)
        summon(1, Py_MIN(threads + 1, MOST_READERS));
    return DISK_CHUNK;
}

// Copy chunks until all are claimed, or `most` of them.
static void work(Fill *fill, size_t most) {
    static _Thread_local size_t file_chunk = FILE_CHUNK;
    const Source *source = fill->sources;
    size_t source_start = 0, total = fill->target.len, at;
    for (size_t done = 0; done < most; done++) {
        // The owner's reads stay short, as it must look for Ctrl-C between them.
        size_t chunk = !fill->reads_files ? CHUNK : most == SIZE_MAX ? file_chunk : FILE_CHUNK;
        if ((at = atomic_fetch_add(&fill->claimed, chunk)) >= total) break;
        long long start = fill->reads_files ? nanoseconds() : 0;
        for (size_t end = Py_MIN(at + chunk, total), nbytes; at < end; at += nbytes) {
            while (source_start + source->room <= at) source_start += source++->room;
            nbytes = Py_MIN(end, source_start + source->room) - at;
            char *to = (char *)fill->target.buf + at;
            if (source->buffer.obj) {
                copy_part(to, &source->buffer, at - source_start, nbytes, fill->target.itemsize);
            } else if (!read_extent((char *)fill->target.buf + source_start, source->room,
                                    &source->extent, at - source_start, at - source_start + nbytes,
                                    fill->target.itemsize)) {
                fill->has_failed = 1;
                fill->claimed = total;
            }
        }
        if (fill->reads_files) file_chunk = pace(start, chunk);
    }
#ifdef __SSE2__
    _mm_sfence();
#endif
}

static Fill *join_oldest(void) {
    lock();
    Fill *fill = queue;
    while (fill && fill->claimed >= (size_t)fill->target.len) fill = fill->next;
    if (fill) fill->helpers++;
    unlock();
    return fill;
}

static void *serve(void *Py_UNUSED(argument)) {
    pthread_setname_np(pthread_self(), "jaxops-gather");
    for (;;) {
        sem_wait(&summons);
        for (Fill *fill; (fill = join_oldest()); fill->helpers--) work(fill, SIZE_MAX);
    }
    return NULL;
}

static void enqueue(Fill *fill, int helpers) {
    lock();
    Fill **link = &queue;
    while (*link) link = &(*link)->next;
    *link = fill;
    unlock();
    summon(helpers, helpers);
}

// Drop the unclaimed chunks, and wait for the rest.
static void retire(Fill *fill) {
    lock();
    fill->claimed = fill->target.len;
    Fill **link = &queue;
    while (*link && *link != fill) link = &(*link)->next;
    if (*link) *link = fill->next;
    unlock();
    while (fill->helpers) sched_yield();
}

static void release(Fill *fill) {
    while (fill->count) PyBuffer_Release(&fill->sources[--fill->count].buffer);
    PyBuffer_Release(&fill->target);
}

static void drop(PyObject *capsule) {
    Fill *fill = PyCapsule_GetPointer(capsule, NULL);
    retire(fill);
    release(fill);
    PyMem_Free(fill);
}

static PyObject *finish(PyObject *capsule, PyObject *Py_UNUSED(arguments)) {
    Fill *fill = PyCapsule_GetPointer(capsule, NULL);
    int is_over;
    do {  // A disk may be slow, so Ctrl-C gets a turn now and then.
        PyThreadState *released = fill->keeps_gil ? NULL : PyEval_SaveThread();
        work(fill, fill->reads_files ? FILE_CHUNKS_BETWEEN_SIGNALS : SIZE_MAX);
        if ((is_over = fill->claimed >= (size_t)fill->target.len)) retire(fill);
        if (released) PyEval_RestoreThread(released);
    } while (!is_over && !PyErr_CheckSignals());
    if (!is_over) retire(fill);
    release(fill);
    return is_over ? PyBool_FromLong(!fill->has_failed) : NULL;
}

static int refuse(const char *reason) {
    PyErr_SetString(PyExc_BufferError, reason);
    return -1;
}

// Holding a buffer keeps its memory alive.
static int hold(Fill *fill, PyObject *target, PyObject *sources) {
    if (PyObject_GetBuffer(target, &fill->target, PyBUF_WRITABLE)) return -1;
    Py_ssize_t total = 0, size = fill->target.itemsize;
    if (!size || LINE % size) return refuse("An element's size must divide a cache line.");
    while (fill->count < PyTuple_Size(sources)) {
        Source *source = &fill->sources[fill->count];
        PyObject *given = PyTuple_GetItem(sources, fill->count);
        if (PyTuple_Check(given)) {
            Extent *extent = &source->extent;
            if (!PyArg_ParseTuple(given, "iLnin", &extent->descriptor, &extent->offset,
                                  &source->room, &extent->cast, &extent->columns))
                return -1;
            if (!suits(extent, source->room, size))
                return refuse("An extent does not suit the target's elements.");
            fill->reads_files = 1;
        } else {
            if (PyObject_GetBuffer(given, &source->buffer, PyBUF_STRIDES)) return -1;
            source->room = source->buffer.len / Py_MAX(source->buffer.itemsize, 1) * size;
        }
        fill->count++;
        if (source->buffer.obj && source->buffer.itemsize < size)
            return refuse("A source is narrower than the target.");
        total += source->room;
    }
    return total == fill->target.len ? 0 : refuse("The sources and the target differ in size.");
}

static PyObject *start(PyObject *Py_UNUSED(module), PyObject *arguments) {
    static PyMethodDef finisher = {"finish", finish, METH_NOARGS, NULL};
    PyObject *target, *sources;
    int helpers, keeps_gil = 0;
    if (!PyArg_ParseTuple(
            arguments, "OO!i|p", &target, &PyTuple_Type, &sources, &helpers, &keeps_gil))
        return NULL;
    Fill *fill = PyMem_Calloc(1, sizeof(Fill) + PyTuple_Size(sources) * sizeof(Source));
    if (!fill) return PyErr_NoMemory();
    fill->keeps_gil = keeps_gil;
    PyObject *capsule = PyCapsule_New(fill, NULL, drop), *result = NULL;
    if (!capsule) PyMem_Free(fill);
    else if (!hold(fill, target, sources) && (result = PyCFunction_New(&finisher, capsule)))
        enqueue(fill, Py_MIN(helpers, fill->target.len / CHUNK - 1));
    Py_XDECREF(capsule);
    return result;
}

static PyObject *copy_matrix(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *target, *source, *result = NULL;
    Py_buffer to = {0}, from = {0};
    int cast;
    if (PyArg_ParseTuple(arguments, "OOi", &target, &source, &cast) &&
        !PyObject_GetBuffer(target, &to, PyBUF_STRIDES | PyBUF_WRITABLE) &&
        !PyObject_GetBuffer(source, &from, PyBUF_STRIDES)) {
        PyThreadState *released = PyEval_SaveThread();
        int is_copied = copy_between(&to, &from, cast);
        PyEval_RestoreThread(released);
        result = PyBool_FromLong(is_copied);
    }
    PyBuffer_Release(&from);
    PyBuffer_Release(&to);
    return result;
}

static PyObject *fits_int32(PyObject *Py_UNUSED(module), PyObject *array) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(array, &buffer, PyBUF_SIMPLE)) return NULL;
    uint64_t value, seen = 0;
    for (Py_ssize_t i = 0; i < buffer.len / 8; i++) {
        memcpy(&value, (char *)buffer.buf + 8 * i, 8);
        seen |= value - INT32_MIN;  // From 0 to UINT32_MAX, if it fits.
    }
    PyBuffer_Release(&buffer);
    return PyBool_FromLong(seen <= UINT32_MAX);
}

static void forget_threads(void) {
    for (; queue; queue = queue->next) queue->helpers = 0;
    threads = 0;
    unlock();
}

static void set_up(void) {
    sem_init(&summons, 0, 0);
    pthread_atfork(lock, unlock, forget_threads);
}

static int add_constants(PyObject *module) {
    return PyModule_AddIntConstant(module, "LONGEST_ROW", LONGEST_ROW);
}

PyMODINIT_FUNC PyInit__gather(void) {
    static PyMethodDef functions[] = {
        {"start", start, METH_VARARGS, NULL}, {"copy_matrix", copy_matrix, METH_VARARGS, NULL},
        {"fits_int32", fits_int32, METH_O, NULL}, {0}};
    static PyModuleDef_Slot slots[] = {
        {Py_mod_exec, add_constants},
#ifdef Py_GIL_DISABLED
        {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
        {0}};
    static PyModuleDef module = {
        PyModuleDef_HEAD_INIT, .m_name = "_gather", .m_methods = functions, .m_slots = slots};
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_up);
    return PyModuleDef_Init(&module);
}
