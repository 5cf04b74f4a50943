from retrodream.utils.seeding import derive_evaluation_seed, derive_training_seed


def test_training_and_evaluation_seeds_are_disjoint():
    assert max(map(derive_evaluation_seed, range(999))) < min(map(derive_training_seed, range(999)))
