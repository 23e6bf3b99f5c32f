"""Every law, the most basic first: the cure for an early failure often cures later ones."""

from dynamo_subclass_fix.torch_api.release import require_release

require_release("dynamo_subclass_fix.testing", 2, 4)

from dynamo_subclass_fix.testing.laws import compiled, copies, routes, state, structure, writes  # noqa: E402

LAWS = (
    structure.flatten_round_trip,
    structure.inner_tensors_declared,
    structure.metadata_comparable,
    structure.outer_matches_content,
    structure.rules_match_dense,
    copies.detach_aliases,
    copies.parameter_keeps_class,
    writes.views_alias,
    writes.writes_land,
    copies.copies_independent,
    copies.serialisation_keeps_everything,
    routes.meta_round_trip,
    routes.shards_match_dense,
    routes.safetensors_round_trip,
    state.no_hidden_state,
    state.no_side_effects,
    compiled.compiled_forward,
    compiled.compiled_backward,
    compiled.metadata_guarded,
    compiled.no_needless_recompilation,
    compiled.dynamic_shapes,
    routes.export_matches_eager,
)
