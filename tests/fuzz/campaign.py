"""Run mutated models in a worker process with memory and time limits, and count the outcomes.

mkdir /tmp/seeds && CIRCLET_TEST_SEEDS=/tmp/seeds pytest tests/kernels    # optional: many more seeds
python -m tests.fuzz.campaign --count 20000 --seeds /tmp/seeds --save /tmp/faults
python -m tests.fuzz.campaign --replay /tmp/faults/123.model
"""

import argparse
import os
import random
import tempfile
import warnings
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np

from tests.fuzz.mutant_runner import MutantRunner, check_mutant, list_operators
from tests.fuzz.mutator import mutate_inputs, mutate_model
from tests.fuzz.seeds import group_seeds_by_operator
from tests.support import ENGINES


def run_campaign(mutant_numbers, engines=ENGINES, seed_directory=None, output_directory=None):
    """Yield (outcome, description) for each mutant. Its number and the seed models determine a mutant."""
    seed_groups = group_seeds_by_operator(seed_directory)
    with closing(MutantRunner(engines)) as runner:
        for number in mutant_numbers:
            rng = random.Random(number)
            seed_model, seed_inputs = rng.choice(rng.choice(seed_groups))
            mutant, inputs = mutate_model(seed_model, rng), mutate_inputs(seed_inputs, rng)
            outcome, description = runner.run(mutant, inputs)
            if outcome.is_failure:
                description = f"mutant {number} {' '.join(list_operators(mutant))[:60]}: {description}"
                if output_directory:
                    Path(output_directory, f"{number}.model").write_bytes(mutant)
                    numeric_inputs = [array for array in inputs if array.dtype.kind in "biufc"]
                    np.savez(Path(output_directory, f"{number}.npz"), *numeric_inputs)
            yield outcome, description


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--start", type=int, default=0, help="number of the first mutant")
    parser.add_argument("--count", type=int, default=20_000, help="number of mutants")
    parser.add_argument(
        "--engines", nargs="*", default=ENGINES, help="with none, only read and write each mutant"
    )
    parser.add_argument("--seeds", type=Path, help="directory of additional seed models")
    parser.add_argument("--save", type=Path, help="output directory for failing mutants")
    parser.add_argument("--replay", type=Path, help="run one saved mutant in this process")
    arguments = parser.parse_args()
    if path := arguments.replay:
        warnings.simplefilter("error", RuntimeWarning)
        inputs = list(np.load(path.with_suffix(".npz")).values())
        print(check_mutant(path.read_bytes(), inputs, arguments.engines).value)
        return 0
    if arguments.save:
        arguments.save.mkdir(exist_ok=True)
    numbers, outcome_counts = range(arguments.start, arguments.start + arguments.count), Counter()
    with tempfile.TemporaryDirectory() as os.environ["CIRCLET_CACHE_DIR"]:
        for outcome, description in run_campaign(numbers, arguments.engines, arguments.seeds, arguments.save):
            outcome_counts[outcome] += 1
            if outcome.is_failure:
                print(f"{outcome.value}: {description}", flush=True)
    for outcome, count in outcome_counts.most_common():
        print(f"{count:7,}  {outcome.value}")
    return int(any(outcome.is_failure for outcome in outcome_counts))


if __name__ == "__main__":
    raise SystemExit(main())
