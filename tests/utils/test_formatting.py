import pytest

from retrodream.utils.formatting import format_score


@pytest.mark.parametrize(
    ("score", "expected"), [(0.0437, "0.0437"), (0.5, "0.500"), (7, "7"), (-53.26, "-53.3"), (2759.4, "2,759")]
)
def test_scores_keep_three_significant_digits(score, expected):
    assert format_score(score) == expected
