"""The names that a release promises. docs/reference.md is generated from their docstrings.

Any other name is a private helper, whether or not it begins with an underscore. The list is here,
and not in an `__all__` of each module, because that would take released names from `import *`.
"""

PUBLIC = {
    "stablib": """
        measure_stability Stability boundary_distance BoundaryDistance certified_radius
        robust_error certified_error certified_margins pgd lipschitz_bound model_norms arc_bound
        compare Variant UnsupportedModel DoubtfulResult CutShort MixedUnits""",
    "stablib.bounds.norms": "ModelNorms",
    "stablib.tools.comparison.result": "Comparison",
    # The theorems.
    "stablib.bounds.result": "Bound",
    "stablib.bounds.stability": """
        ScoreClass theorem_4 theorem_5 explicit_finite explicit_infinite corollary_6 corollary_7
        explicit_ceiling parameters_needed balanced_ceiling""",
    "stablib.bounds.arc": """
        NetworkClass kappa intermediate_example lemma_2 lemma_6 dudley_integral theorem_5 theorem_6
        theorem_7 theorem_9 one_scale_bound proposition_4 risk_bound corollary_8 standard_factor
        adversarial_factor weight_factor""",
    "stablib.bounds.comparators": "golowich neyshabur bartlett awasthi",
    "stablib.bounds.rademacher": "finite_class_complexity linear_complexity network_complexity",
    "stablib.bounds.isoperimetry": """
        LAWS tail_bound valid_constant sample measured_tail constant_lower_bound""",
    "stablib.bounds.geometry": """
        halfspace_distance ball_distance polytope_distance linear_margin grid_margin sign ramp""",
    # Training and storing.
    "stablib.training.data": "DATASETS SPHERE_NOISE Data Split class_name load_data",
    "stablib.training.models": "Heaviside mlp vgg count_parameters",
    "stablib.training.optim": "Muon orthogonalise sam_backward has_bfloat16",
    "stablib.training.runs": "MLPRun VGGRun",
    "stablib.training.loop": "start_training accuracy",
    "stablib.experiments.store": "open_store",
    # What the notebooks use.
    "stablib.progress": "say working",
    "stablib.display.plots": """
        use_theme panels lines columns show tabulate state itemise over_seeds verdicts digits
        bracketed accuracy_band against_accuracy boundary_pairs by_dataset by_network pixels
        plain_ticks COLOURS BLUE BROWN GREEN GREY ORANGE PINK PURPLE RED SKY""",
    "stablib.replication.lab.session": "Lab open_lab checked_lab",
    "stablib.measurements": "gaps_and_norms radius_grid_protocol",
    "stablib.measurements.controls": "co_stability_bracket weight_norms",
    "stablib.measurements.distances": "unpacked robust_radii areas band_width",
    "stablib.replication.study.paper_a": """
        stability_claims co_stability_claims proof_claims control_claims step_claims is_proven
        log10_w""",
    "stablib.replication.study.paper_b": """
        complexity_claims decay_claims with_weight_factors ratios plotted_ratio map_cells
        map_effects""",
    "stablib.replication.study.regime_b": "constant_error COLLAPSE",
    "stablib.replication.study.predictors": "predictors correlations weakest_within",
    "stablib.experiments.reference": "network test_images unavailable",
    "stablib.replication.report.summary": "show_published",
    "stablib.tools.readers.options": "read_options",
    "stablib.tools.audit.case": "open_case",
    "stablib.tools.audit.findings": """
        examine per_class side_by_side sample_table write_samples chance_warning""",
    "stablib.tools.audit.figures": "accuracy_bands class_brackets least_stable",
    "stablib.tools.audit.summary": "answer on_the_norms proven witnessed reservations down up",
    "stablib.tools.audit.tables": "distances classes nearest_samples outcomes norms",
    "stablib.tools.audit.origin": "origin",
}
