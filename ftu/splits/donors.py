"""Matching donors between two sets of slides."""

from collections import defaultdict
from collections.abc import Sequence

from ftu.runs.metadata import Donor


def match_donors(
    donors: Sequence[Donor], references: Sequence[Donor], *, across_sources: bool = False
) -> list[list[int]]:
    """Return, for each of `donors`, the indices of the same donor in `references`.

    Two named patients match by name. Otherwise organ, age and sex must be equal and, unless
    `across_sources`, the slides must not come from two different named sources.
    """
    by_patient, by_demographics = defaultdict(list), defaultdict(list)
    for index, reference in enumerate(references):
        by_patient[reference.patient_hash].append(index)
        by_demographics[reference.demographics_hash].append(index)
    by_patient[""], by_demographics[""] = [], []

    def is_implied_match(donor: Donor, reference: Donor) -> bool:
        has_two_sources = len({donor.source, reference.source} - {""}) == 2
        are_both_named = donor.patient_hash and reference.patient_hash
        return not are_both_named and (across_sources or not has_two_sources)

    return [
        by_patient[donor.patient_hash]
        + [
            index
            for index in by_demographics[donor.demographics_hash]
            if is_implied_match(donor, references[index])
        ]
        for donor in donors
    ]
