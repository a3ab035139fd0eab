"""What fitbatch must do about each kind in its default scenario. Any other must be split whole.

Equal values alone would also be given by a run that never needed help, or by a slower remedy.
"""

_PAGED = """
    inside_by_rare_positives inside_halved_when_large inside_dice inside_by_token_count
    inside_balanced_classes branch_on_equal_tensors branch_on_a_count branch_on_a_list
    branch_in_a_gradient_hook hf_mixtral_balanced torchmetrics_inside data_parallel
    hf_clip_hidden_states scaled_by_batch_maximum scaled_by_python_maximum
    rescaled_only_with_an_outlier clipped_at_rare_peak normalised_through_numpy counts_rows
    counts_rows_in_buffer moving_average moving_average_through_data running_maximum
    plain_tensor_changed_in_place codebook_through_data weight_clamped_in_forward
    numbers_in_nested_list keeps_attention_map keeps_numpy_copy expert_capacity_by_cumsum
    gradient_clipped_by_hook gradient_clamped_by_hook forces_from_energy embedding_with_max_norm
    instance_norm_statistics fake_quantised trimmed_to_longest_row
    packed_inside_with_list_of_lengths returns_distribution counter_in_numpy_array figures_in_deque
    queue_of_features large_integer_buffer record_kept_as_a_number state_carried_on_the_model
    penalty_for_duplicate_rows mean_within_groups_of_rows iterates_until_all_rows_settle
    penalty_added_to_the_inner_loss learnt_weights_of_inner_losses bags_with_offsets
    grad_cam_hook_keeps_the_gradient hook_adds_to_a_buffer spectral_norm_inside_a_checkpoint
    another_path_for_the_size_of_a_cut large_batches_train_fewer_layers
    graphs_centred_over_all_nodes graphs_divided_by_all_nodes graphs_by_rank_among_all_nodes
    packed_left_in_sorted_order packed_returns_its_tokens
    hf_clip hf_mixtral inside_boolean_index_flat inside_ctc inside_hardest_rows inside_kl_batchmean
"""
# Paged at first, and then their blocks are recomputed, or their logits are computed in tiles.
_RECOMPUTED = """
    reads_a_graph_through_a_closure vocabulary_none_times_mask vocabulary_focal
    vocabulary_hardest_tokens vocabulary_boolean_index vocabulary_boolean_index_by_hand
    vocabulary_gathered vocabulary_clamped_through_data
"""
# Under --micro-batch only, where no paged step comes first to show the trouble.
_REFUSED = """
    layer_replaced_after_the_forward
    stock_layer_tuned_after_the_forward batched_gradients global_switch_around_one_call
"""
# Calls under a transform are not watched. The others can be split along their few time steps,
# which are within the size that is asked for.
_LEFT_ALONE = """
    func_grad forward_mode_derivative pairs_of_neighbours groups_of_four
    permutation_of_rows_as_argument another_path_for_full_batches another_path_for_a_known_shape
    another_path_for_whole_groups threshold_behind_another closed_gate_for_large_batches
    loop_over_full_groups threshold_behind_a_type_check
"""

_EVERYWHERE = {
    name: remedy
    for remedy, names in {
        "offload": _PAGED,
        "offload and recompute": _RECOMPUTED,
        "refusal": _REFUSED,
        "none": _LEFT_ALONE,
    }.items()
    for name in names.split()
}
_PAGED_ON_THE_CPU = """
    inside_soft_targets inside_rmse inside_two_terms inside_bce_sigmoid inside_bce_weighted
    inside_masked_entries inside_minus_infinity inside_swapped_arguments inside_target_reused
"""
_BY_DEVICE = {"cpu": dict.fromkeys(_PAGED_ON_THE_CPU.split(), "offload"), "cuda": {}}


def expected(name: str, device: str) -> str:
    return (_EVERYWHERE | _BY_DEVICE[device]).get(name, "split")


def used(report) -> str:
    """The step that runs out of memory is paged whatever follows, so any split counts as one."""
    methods = {size.method for size in report.sizes}
    if report.refusal:
        return "refusal"
    return "split" if "split" in methods else " and ".join(sorted(methods)) or "none"
