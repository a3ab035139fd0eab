"""What fitbatch must do about each kind in its default scenario. Any other must be split whole.

Equal values alone would also be given by a run that never needed help, or by a slower remedy.
"""

_OTHERWISE = {
    # Their weights' copies or gradients are most of what they take.
    "inner_step_of_meta_learning": "recompute",
    "reads_a_graph_through_a_closure": "recompute",
    # Its first input has the words of all samples, and no dimension for those.
    "bags_with_offsets": "none",
}


def expected(name: str) -> str:
    return _OTHERWISE.get(name, "split")


def used(report) -> str:
    """The step that runs out of memory is paged whatever follows, so the best remedy counts."""
    methods = {size.method for size in report.sizes}
    return next((each for each in ("split", "recompute", "offload") if each in methods), "none")
