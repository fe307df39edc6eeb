import numpy as np
import pytest

from adloom.models.runtime.compiled.registers import allocate


@pytest.mark.parametrize("seed", range(20))
def test_a_register_keeps_its_place_until_it_is_last_read(seed):
    random, steps, count = np.random.default_rng(seed), [], 0
    for size in random.integers(1, 9, 60):
        steps.append(
            (np.arange(count, count + size), [random.integers(max(0, count - 30), count, 4)] if count else [])
        )
        count += size
    kept = random.integers(0, count, 5)
    places, memory = allocate(steps, kept), {}
    for written, read in steps:
        assert np.diff(places[written]).tolist() == [1] * (len(written) - 1)
        memory.update(zip(places[written], written, strict=True))  # a step may write before it has read
        assert all(memory[places[register]] == register for registers in read for register in registers)
    assert all(memory[places[register]] == register for register in kept)
    assert places.max() < count / 2
