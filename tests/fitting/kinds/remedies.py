"""What fitbatch must do about each kind in its default scenario. Any other must be split whole.

Equal values alone would also be given by a run that never needed help, or by a slower remedy.
"""

# The forward runs whole, and its submodules are split or recomputed.
_PARTS = """
    inside_none_times_mask inside_halved_when_large inside_dice inside_by_token_count
    inside_balanced_classes inside_huber_sum_by_len inside_first_rows inside_if_any_token
    branch_on_any_row branch_on_all_rows branch_on_membership branch_on_equal_tensors
    branch_on_the_rows_found branch_on_a_count branch_on_the_gradient_alone branch_on_a_list
    branch_in_compiled_code branch_in_evaluation every_cut_imputes_the_batch_mean
    every_cut_counts_into_a_buffer guarded_arm_mixes_the_rare_rows branch_on_two_conditions
    branch_matters_for_a_third_cut branch_matters_at_the_third_fork
    harmless_guard_hides_a_branch_on_a_length rare_count_beside_a_steady_one
    split_along_time_reads_the_first_token asserts_that_some_row_is_valid adopted_in_inference_mode
    branch_in_a_gradient_hook hf_mixtral_balanced hf_generate hf_generate_between_steps
    torchmetrics_inside data_parallel hf_clip_hidden_states scaled_by_batch_maximum
    scaled_by_python_maximum rescaled_only_with_an_outlier clipped_at_rare_peak
    normalised_through_numpy pairs_of_neighbours groups_of_four mixes_after_warm_up counts_rows
    counts_rows_in_buffer moving_average moving_average_through_data running_maximum
    plain_tensor_changed_in_place codebook_through_data initialised_from_first_batch
    weight_clamped_in_forward numbers_in_nested_list keeps_attention_map keeps_numpy_copy
    expert_capacity_by_cumsum forces_from_energy embedding_scaled_by_frequency
    embedding_with_max_norm fake_quantised packed_inside_with_list_of_lengths returns_distribution
    returns_python_figures counter_in_numpy_array figures_in_deque queue_of_features
    large_integer_buffer record_kept_as_a_number state_carried_on_the_model
    penalty_for_duplicate_rows mean_within_groups_of_rows iterates_until_all_rows_settle
    penalty_added_to_the_inner_loss learnt_weights_of_inner_losses reads_a_graph_through_a_closure
    packed_sequence_as_input bags_with_offsets inner_term_switched_on_by_attribute
    spectral_norm_inside_a_checkpoint grad_cam_hook_keeps_the_gradient hook_adds_to_a_buffer
    another_path_for_large_batches another_path_for_full_batches another_path_for_the_size_of_a_cut
    another_path_for_many_tokens another_path_for_many_elements another_path_for_a_known_shape
    another_path_for_whole_groups divided_by_a_size_with_a_floor threshold_behind_a_read
    threshold_behind_another large_batches_train_fewer_layers closed_gate_for_large_batches
    loop_over_full_groups threshold_behind_a_type_check threshold_through_ceil
    threshold_through_negation threshold_through_divmod threshold_through_abs
    threshold_through_shift threshold_through_a_share threshold_through_nelement
    threshold_through_torch_numel
"""
_REFUSED = """
    inner_step_of_meta_learning setting_changed_before_the_backward layer_replaced_after_the_forward
    stock_layer_tuned_after_the_forward batched_gradients global_switch_around_one_call
    vocabulary_hardest_tokens vocabulary_gathered vocabulary_boolean_index_by_hand
    gradient_clipped_by_hook vocabulary_clamped_through_data
"""
_LEFT_ALONE = "func_grad forward_mode_derivative"  # calls under a transform are not watched

_EVERYWHERE = {
    name: remedy
    for remedy, names in {"parts": _PARTS, "refusal": _REFUSED, "none": _LEFT_ALONE}.items()
    for name in names.split()
}
_BY_DEVICE = {
    "cpu": {
        # Here one_hot() reads the smallest and the largest label of the batch.
        "inside_soft_targets": "parts",
        "inside_rmse": "parts",
        "inside_two_terms": "parts",
        "anomaly_detection_and_saved_on_cpu": "refusal",  # the CPU's cap counts what is saved
    },
    "cuda": {"buffer_written_for_rare_rows": "parts"},  # only this generator draws such a row
}


def expected(name: str, device: str) -> str:
    return (_EVERYWHERE | _BY_DEVICE[device]).get(name, "split")


def used(report) -> str:
    methods = {size.method for size in report.sizes}
    if report.refusal:
        return "refusal"
    return "parts" if "parts" in methods else " and ".join(sorted(methods)) or "none"
