"""The driver: the runtime functions that interpret the bytecode. `run_frame` is their entry point."""

from collections.abc import Iterator

from circlet.codegen.abi import (
    CYCLE_COUNTER_SYMBOL,
    WORD_BYTES,
    CounterField,
    ExitStatus,
    FrameField,
    InstructionField,
    Opcode,
    ThreadPoolField,
)
from circlet.codegen.llvm.ir_builder import NULL, IRValue
from circlet.codegen.llvm.kernel_call import (
    FAULT_INDEX_SHIFT,
    RUN_INSTRUCTION,
    emit_argument_pointer,
    emit_main_scratch,
    emit_next_instruction,
    run_batch_item,
    run_loop_items,
    run_partition,
)
from circlet.codegen.llvm.module import FunctionDefinition
from circlet.codegen.llvm.parallel_for import await_partition, run_chunks, run_in_parallel, run_worker_loop
from circlet.codegen.llvm.scalar_builder import ScalarBuilder, define_function, emit_functions
from circlet.codegen.targets import Target

_ITERATIONS_BETWEEN_YIELDS = 1 << 10
_MIN_UNEVEN_ITEMS_PER_THREAD = 4


@define_function(CYCLE_COUNTER_SYMBOL)
def read_cycle_counter(builder: ScalarBuilder) -> None:
    builder.emit_return(builder.emit_read_cycle_counter())


@define_function("distribute", frame="ptr", scratch="ptr", instruction="ptr", pool="ptr")
def distribute_instruction(
    builder: ScalarBuilder, frame: IRValue, scratch: IRValue, instruction: IRValue, pool: IRValue
) -> None:
    """Run a kernel call or a parallel loop, on the threads of `pool` if it is large enough."""
    task_count = builder.emit_load(instruction, InstructionField.TASK_COUNT)
    builder.emit_return_if(builder.emit_equal(task_count, 0), 0)
    is_loop = builder.emit_equal(builder.emit_load(instruction, InstructionField.OPCODE), Opcode.PARALLEL_FOR)
    item_count = builder.emit_load(instruction, InstructionField.ITEM_COUNT)
    cycles = builder.emit_load(instruction, InstructionField.CYCLES)
    is_large = builder.emit_compare(
        "icmp sgt", cycles, builder.emit_load(frame, FrameField.MIN_PARALLEL_CYCLES)
    )
    with builder.emit_if(builder.emit_binary("and", builder.emit_not_equal(pool, NULL), is_large)):
        # A loop with too few items to divide evenly runs on this thread, and its kernels are divided instead.
        thread_count = builder.emit_load(pool, ThreadPoolField.THREAD_COUNT)
        is_uneven = builder.emit_binary(
            "and",
            builder.emit_not_equal(builder.emit_binary("urem", item_count, thread_count), 0),
            builder.emit_compare(
                "icmp ult", item_count, builder.emit_binary("mul", thread_count, _MIN_UNEVEN_ITEMS_PER_THREAD)
            ),
        )
        with builder.emit_if(builder.emit_binary("and", is_loop, is_uneven)):
            builder.emit_return(
                builder.emit_call(run_loop_items, frame, scratch, instruction, pool, 0, item_count)
            )
        builder.emit_return(builder.emit_call(run_in_parallel, frame, instruction, pool))
    is_one_call = builder.emit_binary(
        "and", builder.emit_equal(item_count, 1), builder.emit_equal(is_loop, 0)
    )
    with builder.emit_if(is_one_call):
        builder.emit_return(
            builder.emit_call(run_batch_item, frame, scratch, scratch, instruction, 0, 0, task_count)
        )
    builder.emit_return(builder.emit_call(run_partition, frame, instruction, scratch, 0, 0, 1))


@define_function(RUN_INSTRUCTION.symbol, frame="ptr", scratch="ptr", instruction="ptr", pool="ptr")
def run_instruction(
    builder: ScalarBuilder, frame: IRValue, scratch: IRValue, instruction: IRValue, pool: IRValue
) -> None:
    """Run a kernel call or a parallel loop. While profiling, add up the cycles of the calling thread."""
    counters = builder.emit_load(frame, FrameField.CYCLE_COUNTERS, "ptr")
    with (
        builder.emit_if(builder.emit_not_equal(counters, NULL)),
        builder.emit_if(builder.emit_equal(scratch, emit_main_scratch(builder, frame))),
    ):
        start_cycles = builder.emit_read_cycle_counter()
        status = builder.emit_call(distribute_instruction, frame, scratch, instruction, pool)
        elapsed_cycles = builder.emit_binary("sub", builder.emit_read_cycle_counter(), start_cycles)
        index = builder.emit_load(instruction, InstructionField.INDEX)
        record = builder.emit_offset(counters, index, WORD_BYTES * len(CounterField))
        size = builder.emit_load(builder.emit_load(record, CounterField.SIZE_ADDRESS, "ptr"), 0)
        builder.emit_increment(record, CounterField.CYCLES, elapsed_cycles)
        builder.emit_increment(record, CounterField.EXECUTION_COUNT, 1)
        builder.emit_increment(record, CounterField.SIZE_SUM, size)
        builder.emit_return(status)
    builder.emit_return(builder.emit_call(distribute_instruction, frame, scratch, instruction, pool))


def _emit_control_flow(
    builder: ScalarBuilder, frame: IRValue, instruction: IRValue, opcode: IRValue, iteration_counter: IRValue
) -> None:
    jump_target, scratch = (
        builder.emit_load(instruction, InstructionField.JUMP_TARGET),
        emit_main_scratch(builder, frame),
    )

    def emit_jump_if(condition: IRValue) -> None:
        with builder.emit_if(condition):
            builder.emit_store(frame, FrameField.PROGRAM_COUNTER, jump_target)

    def emit_argument(index: int) -> IRValue:
        return emit_argument_pointer(builder, frame, scratch, instruction, index)

    emit_jump_if(builder.emit_equal(opcode, Opcode.PARALLEL_FOR))
    with builder.emit_if(builder.emit_equal(opcode, Opcode.JUMP_IF_FALSE)):
        emit_jump_if(builder.emit_equal(builder.emit_effect("i8", 0, f"load i8, {emit_argument(0)}"), 0))
    with builder.emit_if(builder.emit_equal(opcode, Opcode.JUMP_IF_ALIASED)):
        emit_jump_if(builder.emit_equal(emit_argument(0), emit_argument(1)))
    with builder.emit_if(builder.emit_equal(opcode, Opcode.CHECKPOINT)):
        builder.emit_store(frame, FrameField.ROLLBACK_TARGET, jump_target)
    with builder.emit_if(builder.emit_equal(opcode, Opcode.LOOP_END)):
        counter = emit_argument(0)
        count = builder.emit_binary("add", builder.emit_effect("i32", 0, f"load i32, {counter}"), 1)
        builder.emit_line(f"store {count}, {counter}")
        wide_count = builder.emit_cast("zext", count, "i64")
        with builder.emit_if(
            builder.emit_not_equal(wide_count, builder.emit_load(instruction, InstructionField.TRIP_COUNT))
        ):
            builder.emit_store(frame, FrameField.PROGRAM_COUNTER, jump_target)
            must_yield = builder.emit_equal(
                builder.emit_increment(iteration_counter, 0, 1), _ITERATIONS_BETWEEN_YIELDS
            )
            builder.emit_return_if(must_yield, ExitStatus.YIELD.value)


@define_function("dispatch", frame="ptr", pool="ptr")
def run_dispatch_loop(builder: ScalarBuilder, frame: IRValue, pool: IRValue) -> None:
    """Execute instructions from the frame's program counter on, and return an `ExitStatus`."""
    bytecode, iteration_counter = builder.emit_load(frame, FrameField.BYTECODE, "ptr"), builder.emit_alloca(1)
    builder.emit_store(iteration_counter, 0, 0)
    scratch, bytecode_address = (
        emit_main_scratch(builder, frame),
        builder.emit_cast("ptrtoint", bytecode, "i64"),
    )
    with builder.emit_infinite_loop():
        instruction = builder.emit_offset(bytecode, builder.emit_load(frame, FrameField.PROGRAM_COUNTER))
        opcode = builder.emit_load(instruction, InstructionField.OPCODE)
        next_address = builder.emit_cast("ptrtoint", emit_next_instruction(builder, instruction), "i64")
        builder.emit_store(
            frame, FrameField.PROGRAM_COUNTER, builder.emit_binary("sub", next_address, bytecode_address)
        )
        with builder.emit_if(builder.emit_compare("icmp sge", opcode, Opcode.PARALLEL_FOR)):
            status = builder.emit_call(run_instruction, frame, scratch, instruction, pool)
            with builder.emit_if(builder.emit_not_equal(status, 0)):
                node_index = builder.emit_add(
                    builder.emit_binary("and", status, (1 << FAULT_INDEX_SHIFT) - 1), -1
                )
                builder.emit_store(frame, FrameField.FAULT_NODE, node_index)
                index = builder.emit_binary("lshr", status, FAULT_INDEX_SHIFT)
                builder.emit_store(frame, FrameField.INSTRUCTION_INDEX, index)
                builder.emit_return(ExitStatus.FAULT.value)
        with builder.emit_if(builder.emit_compare("icmp slt", opcode, 0)):
            builder.emit_store(
                frame, FrameField.INSTRUCTION_INDEX, builder.emit_load(instruction, InstructionField.INDEX)
            )
            for exit_opcode, exit_status in (
                (Opcode.HOST_CALL, ExitStatus.HOST_CALL),
                (Opcode.END, ExitStatus.DONE),
            ):
                is_exit = builder.pin_to_current_loop(builder.emit_equal(opcode, exit_opcode.value))
                builder.emit_return_if(is_exit, exit_status.value)
            _emit_control_flow(builder, frame, instruction, opcode, iteration_counter)


@define_function("run_with_pool", frame="ptr", pool="ptr")
def run_with_pool(builder: ScalarBuilder, frame: IRValue, pool: IRValue) -> None:
    """Run the dispatch loop with `pool`. If another call holds the pool, run on one thread."""
    is_locked = builder.emit_not_equal(builder.emit_atomic_rmw("xchg", pool, ThreadPoolField.LOCKED, 1), 0)
    with builder.emit_if(is_locked):
        builder.emit_return(builder.emit_call(run_dispatch_loop, frame, NULL))
    needs_maintenance = builder.emit_atomic_rmw("xchg", pool, ThreadPoolField.NEEDS_MAINTENANCE, 0)
    with builder.emit_if(builder.emit_not_equal(needs_maintenance, 0)):
        builder.emit_store(pool, ThreadPoolField.LOCKED, 0, "release")
        builder.emit_return(ExitStatus.POOL_MAINTENANCE.value)
    status = builder.emit_call(run_dispatch_loop, frame, pool)
    builder.emit_store(pool, ThreadPoolField.LOCKED, 0, "release")
    builder.emit_return(status)


@define_function("run_calibrated", frame="ptr", pool="ptr")
def run_calibrated(builder: ScalarBuilder, frame: IRValue, pool: IRValue) -> None:
    """Run with or without `pool`, as the frame's calibration phase says, and add to the phase's cycles."""
    has_phase_ended = builder.emit_equal(builder.emit_load(frame, FrameField.REMAINING_CALLS), 0)
    builder.emit_return_if(has_phase_ended, ExitStatus.POOL_MAINTENANCE.value)
    status, start_cycles = builder.emit_alloca(1), builder.emit_read_cycle_counter()
    uses_workers = builder.emit_equal(builder.emit_load(frame, FrameField.SINGLE_THREADED), 0)
    with builder.emit_if(uses_workers):
        builder.emit_store(status, 0, builder.emit_call(run_with_pool, frame, pool))
    with builder.emit_if(builder.emit_equal(uses_workers, 0)):
        builder.emit_store(status, 0, builder.emit_call(run_dispatch_loop, frame, NULL))
    elapsed_cycles = builder.emit_binary("sub", builder.emit_read_cycle_counter(), start_cycles)
    builder.emit_increment(frame, FrameField.ELAPSED_CYCLES, elapsed_cycles)
    is_done = builder.emit_equal(builder.emit_load(status, 0), ExitStatus.DONE.value)
    builder.emit_increment(frame, FrameField.REMAINING_CALLS, builder.emit_cast("sext", is_done, "i64"))
    builder.emit_return(builder.emit_load(status, 0))


@define_function("run_frame", frame="ptr")
def run_frame(builder: ScalarBuilder, frame: IRValue) -> None:
    """Start or resume the call in `frame`, and return an `ExitStatus`."""
    pool = builder.emit_load(frame, FrameField.THREAD_POOL, "ptr")
    with builder.emit_if(builder.emit_equal(pool, NULL)):
        builder.emit_return(builder.emit_call(run_dispatch_loop, frame, NULL))
    builder.emit_return(builder.emit_call(run_calibrated, frame, pool))


@define_function("roll_back", frame="ptr")
def roll_back(builder: ScalarBuilder, frame: IRValue) -> None:
    """Undo the in-place updates of the failed call in `frame`."""
    target = builder.emit_load(frame, FrameField.ROLLBACK_TARGET)
    builder.emit_return_if(builder.emit_equal(target, 0), 0)
    builder.emit_store(frame, FrameField.PROGRAM_COUNTER, target)
    builder.emit_return(builder.emit_call(run_dispatch_loop, frame, NULL))


def emit_driver(target: Target) -> Iterator[FunctionDefinition]:
    calls = (run_batch_item, run_loop_items, run_partition, distribute_instruction, run_instruction)
    parallel = (await_partition, run_chunks, run_in_parallel, run_worker_loop, run_with_pool, run_calibrated)
    return emit_functions(
        (read_cycle_counter, *calls, run_dispatch_loop, *parallel, run_frame, roll_back), target
    )
