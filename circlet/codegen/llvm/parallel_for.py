"""The runtime functions that divide a kernel call among threads.

Thread t prefers partition t of each kernel, which keeps that partition's data in its cache. A large partition
has several chunks, so that a thread which finishes early can take some from a slower one. The caller runs
every chunk that no worker has claimed, so it never waits for a worker that is parked or descheduled.

Chunks are claimed by ticket. A call's epoch is the ticket of each partition's first chunk, and the last
ticket is always one less than a multiple of `_MAX_CHUNKS`. A thread that holds an old epoch claims nothing.
"""

from circlet.codegen.abi import (
    CACHE_LINE_WORDS,
    WORD_BYTES,
    WORKER_LOOP_SYMBOL,
    InstructionField,
    ThreadPoolField,
    WorkerField,
)
from circlet.codegen.llvm.ir_builder import Index, IRValue, make_constant, to_ir_value
from circlet.codegen.llvm.kernel_call import emit_main_scratch, run_partition
from circlet.codegen.llvm.scalar_builder import ScalarBuilder, define_function

_MAX_CHUNKS = 16  # in a partition; a power of two
_MIN_CHUNK_CYCLES = 40_000
_SPINS_BETWEEN_YIELDS = 1 << 11
_MAX_IDLE_SPINS = 1 << 12  # about 0.1 ms
_MAX_SPINS_DURING_CALL = 1 << 18  # about 6 ms


def _emit_worker_address(builder: ScalarBuilder, pool: IRValue, thread_index: Index) -> IRValue:
    return builder.emit_offset(pool, builder.emit_add(thread_index, 2), WORD_BYTES * CACHE_LINE_WORDS)


def _emit_spin(builder: ScalarBuilder, pool: IRValue, spin_counter: IRValue) -> IRValue:
    """Emit one iteration of a busy wait, and return the number of iterations so far."""
    spin_count = builder.emit_increment(spin_counter, 0, 1)
    if builder.target.family == "x86":
        builder.emit_void_call("llvm.x86.sse2.pause")
    elif builder.target.family == "arm":
        builder.emit_void_call("llvm.aarch64.isb", make_constant(15, "i32"))
    with builder.emit_if(
        builder.emit_equal(builder.emit_binary("urem", spin_count, _SPINS_BETWEEN_YIELDS), 0)
    ):
        builder.emit_call(builder.emit_load(pool, ThreadPoolField.YIELD_FUNCTION, "ptr"))
    return spin_count


def _emit_last_ticket(builder: ScalarBuilder, epoch: IRValue) -> IRValue:
    return builder.emit_binary("or", epoch, _MAX_CHUNKS - 1)


@define_function("run_chunks", pool="ptr", thread_index="i64", partition="i64", epoch="i64")
def run_chunks(
    builder: ScalarBuilder, pool: IRValue, thread_index: IRValue, partition: IRValue, epoch: IRValue
) -> None:
    """Claim and run chunks of `partition` until none is left."""
    worker, last_ticket = _emit_worker_address(builder, pool, partition), _emit_last_ticket(builder, epoch)
    chunk_count = builder.emit_binary("sub", builder.emit_binary("add", last_ticket, 1), epoch)
    with builder.emit_infinite_loop():
        # Load before the atomic RMW, so that the cache line is not acquired exclusively.
        claimed = builder.emit_load(worker, WorkerField.CLAIMED_TICKET, ordering="monotonic")
        builder.emit_return_if(builder.emit_compare("icmp sge", claimed, last_ticket), 0)
        ticket = builder.emit_intrinsic("smax", builder.emit_binary("add", claimed, 1), epoch)
        previous = builder.emit_atomic_rmw("max", worker, WorkerField.CLAIMED_TICKET, ticket)
        with builder.emit_if(builder.emit_compare("icmp slt", previous, ticket)):
            frame = builder.emit_load(pool, ThreadPoolField.FRAME, "ptr")
            instruction = builder.emit_load(pool, ThreadPoolField.INSTRUCTION, "ptr")
            first_chunk = builder.emit_binary("mul", partition, chunk_count)
            chunk = builder.emit_binary("add", first_chunk, builder.emit_binary("sub", ticket, epoch))
            total = builder.emit_binary(
                "mul", builder.emit_load(pool, ThreadPoolField.THREAD_COUNT), chunk_count
            )
            scratch = emit_main_scratch(builder, frame)
            status = builder.emit_call(run_partition, frame, instruction, scratch, thread_index, chunk, total)
            with builder.emit_if(builder.emit_not_equal(status, 0)):
                builder.emit_atomic_rmw("max", worker, WorkerField.STATUS, status)
            # These increments add up to the last ticket.
            builder.emit_atomic_rmw(
                "add", worker, WorkerField.COMPLETED_TICKET, builder.emit_binary("sub", ticket, previous)
            )


def _emit_participation(
    builder: ScalarBuilder, pool: IRValue, thread_index: Index, epoch: IRValue, partition_count: IRValue
) -> None:
    """Run the chunks of `partition_count` partitions, starting with the thread's own."""
    thread_count = builder.emit_load(pool, ThreadPoolField.THREAD_COUNT)
    with builder.emit_loop(0, partition_count) as iteration:
        partition = builder.emit_binary(
            "urem", to_ir_value(builder.emit_add(iteration.index, thread_index)), thread_count
        )
        builder.emit_call(run_chunks, pool, thread_index, partition, epoch)


@define_function("await_partition", pool="ptr", partition="i64", epoch="i64")
def await_partition(builder: ScalarBuilder, pool: IRValue, partition: IRValue, epoch: IRValue) -> None:
    """Spin until `partition` is complete, and return and clear its status."""
    spin_counter, worker = builder.emit_alloca(1), _emit_worker_address(builder, pool, partition)
    builder.emit_store(spin_counter, 0, 0)
    with builder.emit_infinite_loop():
        completed = builder.emit_load(worker, WorkerField.COMPLETED_TICKET, ordering="acquire")
        with builder.emit_if(builder.emit_equal(completed, _emit_last_ticket(builder, epoch))):
            status = builder.emit_load(worker, WorkerField.STATUS)
            with builder.emit_if(builder.emit_not_equal(status, 0)):
                builder.emit_store(worker, WorkerField.STATUS, 0)
            builder.emit_return(status)
        _emit_spin(builder, pool, spin_counter)


@define_function("run_in_parallel", frame="ptr", instruction="ptr", pool="ptr")
def run_in_parallel(builder: ScalarBuilder, frame: IRValue, instruction: IRValue, pool: IRValue) -> None:
    """Publish a kernel call to the workers, take part in it, and return the first nonzero status."""
    thread_count = builder.emit_load(pool, ThreadPoolField.THREAD_COUNT)
    cycles = builder.emit_load(instruction, InstructionField.CYCLES)
    chunk_count = builder.emit_binary(
        "udiv", cycles, builder.emit_binary("mul", thread_count, _MIN_CHUNK_CYCLES)
    )
    chunk_count = builder.emit_intrinsic(
        "smax", to_ir_value(builder.emit_umin(chunk_count, _MAX_CHUNKS)), make_constant(1)
    )
    previous_ticket = _emit_last_ticket(builder, builder.emit_load(pool, ThreadPoolField.EPOCH))
    epoch = builder.emit_binary(
        "sub", builder.emit_binary("add", previous_ticket, 1 + _MAX_CHUNKS), chunk_count
    )
    builder.emit_store(pool, ThreadPoolField.INSTRUCTION, instruction)
    builder.emit_store(pool, ThreadPoolField.FRAME, frame)
    builder.emit_store(pool, ThreadPoolField.EPOCH, epoch, "release")
    _emit_participation(builder, pool, 0, epoch, thread_count)
    with builder.emit_loop(0, thread_count, [make_constant(0)]) as iteration:
        [status] = iteration.carried
        partition_status = builder.emit_call(await_partition, pool, iteration.index, epoch)
        iteration.carried = [builder.emit_select(builder.emit_equal(status, 0), partition_status, status)]
    builder.emit_return(iteration.carried[0])


@define_function(WORKER_LOOP_SYMBOL, pool="ptr", thread_index="i64")
def run_worker_loop(builder: ScalarBuilder, pool: IRValue, thread_index: IRValue) -> None:
    """Run partitions as they are published. Return after a period without any, to park in Python.

    The result is 1 if no call was running at that time.
    """
    last_epoch, spin_counter, idle_spin_counter = (builder.emit_alloca(1) for _ in range(3))
    for variable in (last_epoch, spin_counter, idle_spin_counter):
        builder.emit_store(variable, 0, 0)
    with builder.emit_infinite_loop():
        epoch = builder.emit_load(pool, ThreadPoolField.EPOCH, ordering="acquire")
        with builder.emit_if(builder.emit_not_equal(epoch, builder.emit_load(last_epoch, 0))):
            is_one_chunk = builder.emit_equal(epoch, _emit_last_ticket(builder, epoch))
            thread_count = builder.emit_load(pool, ThreadPoolField.THREAD_COUNT)
            partition_count = builder.emit_select(is_one_chunk, make_constant(1), thread_count)
            _emit_participation(builder, pool, thread_index, epoch, partition_count)
            builder.emit_store(last_epoch, 0, epoch)
            builder.emit_store(spin_counter, 0, 0)
            builder.emit_store(idle_spin_counter, 0, 0)
        spin_count = _emit_spin(builder, pool, spin_counter)
        with builder.emit_if(builder.emit_compare("icmp sgt", spin_count, _MAX_IDLE_SPINS)):
            # Idle time counts only between calls. Otherwise a long last kernel would park the worker just
            # before the next call.
            is_idle = builder.emit_equal(
                builder.emit_load(pool, ThreadPoolField.LOCKED, ordering="monotonic"), 0
            )
            idle_count = builder.emit_increment(
                idle_spin_counter, 0, builder.emit_cast("zext", is_idle, "i64")
            )
            builder.emit_return_if(builder.emit_compare("icmp sgt", idle_count, _MAX_IDLE_SPINS), 1)
            builder.emit_return_if(builder.emit_compare("icmp sgt", spin_count, _MAX_SPINS_DURING_CALL), 0)
