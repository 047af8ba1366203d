"""The corpus in `benchmarks/mistakes`: healthy programs get no finding, and the mistakes that are named stay so."""

import os

import pytest

from benchmarks.mistakes.__main__ import findings_of
from benchmarks.mistakes.healthy import Healthy
from benchmarks.mistakes.twins import Twin, found_in

pytestmark = pytest.mark.slow
HEALTHY, TWINS = found_in("healthy", Healthy), found_in("tuning", Twin) | found_in("held_back", Twin)
NAMED = {
    "adam_rate_kills_relus": "update_too_large",
    "background_is_ignore_index": "loss_input",
    "class_folders_unsorted": "data",
    "class_scores_squashed": "loss_input",
    "column_against_flat_target": "broadcast",
    "cubes_not_standardised": "input_scale",
    "decoder_ends_in_relu": "loss_input",
    "decoder_reads_both_ways": "label_leak",
    "divergence_summed_pixels_averaged": "loss_terms",
    "filter_limits_under_no_grad": "no_gradient",
    "fine_tuning_rate_too_high": "saturated_units",
    "focal_root_of_zero": "nonfinite",
    "halves_of_a_sorted_folder": "data",
    "images_scaled_down_again": "input_scale",
    "loader_in_class_order": "data",
    "log_probs_copied_to_new_tensor": "no_gradient",
    "masks_of_255_in_dice": "loss_input",
    "one_cycle_counts_examples": "optimizer",
    "one_term_of_three_optimised": "loss_terms",
    "pair_distances_broadcast": "broadcast",
    "positions_added_without_grad": "no_gradient",
    "probabilities_taken_as_logits": "loss_input",
    "relu_before_bce_with_logits": "loss_input",
    "rollout_shapes_broadcast": "broadcast",
    "segmenter_rate_too_high": "update_too_large",
    "sentence_label_ignored": "loss_input",
    "squash_correction_after_scaling": "nonfinite",
    "token_model_rate_too_high": "not_learning",
    "trainer_never_steps": "optimizer",
    "validation_in_one_folder": "data",
    "vqvae_rate_too_high": "update_too_large",
}


@pytest.mark.parametrize("name", HEALTHY)
@pytest.mark.sampled
def test_a_healthy_program_has_no_finding(name):
    if HEALTHY[name].slow and not os.environ.get("TRACKDIAG_TEST_HUB"):
        pytest.skip("it downloads a model or trains an agent; set TRACKDIAG_TEST_HUB=1")
    assert findings_of(HEALTHY[name].train, seed=0) == []


@pytest.mark.parametrize("name", TWINS)
@pytest.mark.sampled
def test_a_fixed_twin_has_no_finding(name):
    assert findings_of(lambda watch: TWINS[name].train(False, watch), seed=0) == []


@pytest.mark.parametrize("name", NAMED)
def test_a_reported_mistake_is_the_first_finding(name):
    findings = findings_of(lambda watch: TWINS[name].train(True, watch), seed=0)
    assert findings[0].rule == NAMED[name] and len(findings) <= 3
