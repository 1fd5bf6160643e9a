"""`slices`: a model whose layers are taken from ranges of the inputs' layers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from weightsmith.diagnostics.errors import InputError, listing
from weightsmith.diagnostics.findings import Findings
from weightsmith.merging.architecture.layers import InLayer, Stack, in_layer
from weightsmith.merging.architecture.model import Model
from weightsmith.merging.recipe import schema
from weightsmith.merging.recipe.reading import RecipeStage
from weightsmith.merging.segments import (
    Level,
    ModuleScope,
    Segment,
    Segmenter,
    TensorJob,
    gradient_position,
    unmoved_jobs,
)
from weightsmith.merging.stage_inputs import StageInputs
from weightsmith.merging.transforms.layer_settings import Origins, restack
from weightsmith.merging.transforms.places import why_places_matter
from weightsmith.merging.transforms.transform import Draft, Transform
from weightsmith.weights.roles import (
    Role,
    belongs_to_first_layer,
    is_derived,
    is_vision,
    role_of,
)


class LayerStacking(Transform):
    """Numbers the layers of the slices anew, and makes the config agree."""

    def __init__(self, stage: RecipeStage, inputs: StageInputs, findings: Findings) -> None:
        super().__init__(stage, inputs, findings)
        self._recipe, self._where = stage.recipe, stage.document.where
        self._segmenter = Segmenter(stage, inputs, findings)
        self._origins: list[tuple[Stack, Origins]] = []

    def arrange(self, scope: ModuleScope) -> list[TensorJob] | None:
        if not scope.module.slices:
            return None
        stack = self._main_stack(scope)
        segments = []
        for number, piece in enumerate(scope.module.slices):
            with self._findings.collecting():
                own = Level(piece.parameters, (*scope.keys, "slices", number))
                segments.append(self._slice(piece, stack, [own, *scope.levels]))
        if len(segments) < len(scope.module.slices):
            return []  # the faults are recorded
        places, before, after = [], [], []
        for name in scope.names:
            if (place := in_layer(name)) and place.stack == stack.prefix:
                places.append(place)
            elif self._comes_before_layers(name, segments):
                before.append(name)
            else:
                after.append(name)
        reference = self._inputs.reference_model
        layers = self._layer_jobs(stack, places, segments)
        return [
            *unmoved_jobs(before, segments[0], reference),
            *filter(_has_an_input, layers),
            *unmoved_jobs(after, segments[-1], reference),
        ]

    def update_config(self, draft: Draft) -> None:
        if not draft.config:
            return
        for stack, origins in self._origins:
            draft.changed_stacks.add(stack.prefix)
            with self._findings.collecting(self._where("slices")):
                self._check_places(stack, origins)
                restack(draft.config, self._inputs.reference_model, stack, origins)

    def _check_places(self, stack: Stack, origins: Origins) -> None:
        reference = self._inputs.reference_model
        reason = why_places_matter(stack.settings_in(reference.config))
        if reason is None or all(old == new for new, (_, old) in enumerate(origins)):
            return
        problem = f"A layer of {reference.name} computes something else in another place: {reason}."
        if not self._recipe.allow_crimes:
            raise InputError(
                f"{problem} Keep every layer at its own number, or pass --allow-crimes."
            )
        self._findings.warning(problem)

    def _main_stack(self, scope: ModuleScope) -> Stack:
        reference = self._inputs.reference_model
        prefixes = {place.stack for place in map(in_layer, scope.names) if place}
        stacks = [x for prefix, x in reference.stacks.items() if prefix in prefixes and x.depth]
        # Within one tower, the layers are what the config counts, and there are several of them.
        if len({is_vision(stack.prefix) for stack in stacks}) == 1:
            stacks = [stack for stack in stacks if stack.counts] or stacks
            stacks = [stack for stack in stacks if stack.depth > 1] or stacks
        if len(stacks) == 1:
            return stacks[0]
        found, advice = "none", "Use `models` instead."
        if stacks:
            found = f"several ({listing(stack.prefix + '*' for stack in stacks)})"
            advice = "Put the slices under `modules`."
        raise InputError(
            f"{self._where(*scope.keys, 'slices')}: Slices need one stack of numbered layers, but "
            f"{reference.name} has {found}. {advice}"
        )

    def _slice(self, piece: schema.Slice, stack: Stack, levels: list[Level]) -> Segment:
        keys = levels[0].keys
        sources = self._segmenter.sources(piece.sources, (*keys, "sources"))
        faults = []
        for source, entry in zip(sources, piece.sources, strict=True):
            where, depth = self._where(*source.level.keys, "layer_range"), 0
            if own := source.model.stacks.get(stack.prefix):
                depth = own.depth
            start, end = entry.layer_range or (0, depth)
            if end == -1:
                end = depth
                self._findings.note(f"{where}: -1 is read as {depth}, the end of the layers.")
            source.layers = range(start, end)
            if not 0 <= start < end or (end > depth and source.model not in self._inputs.stand_ins):
                faults.append(
                    f"{where}: The layer_range [{start}, {end}] is empty or does not fit "
                    f"{source.model.name}, which has {depth} layers. The end is excluded, so all "
                    f"of them are [0, {depth}]."
                )
        if not faults and len(lengths := {len(source.layers) for source in sources}) > 1:
            faults.append(
                f"{self._where(*keys)}: The sources of a slice need equally many layers, but their "
                f"layer_range lengths are {listing(sorted(lengths))}."
            )
        if faults:
            raise InputError(*faults)
        return self._segmenter.segment(
            sources, piece.base_model or self._recipe.base_model, levels, sliced=True
        )

    def _comes_before_layers(self, name: str, segments: Sequence[Segment]) -> bool:
        """Whether a tensor outside the layers goes with the first slice, and not with the last."""
        role = role_of(name, self._recipe.roles)
        if role is not None:
            return role is Role.EMBEDDING
        tensor = next(m.tensors[name] for m in self._inputs.everyone if name in m.tensors)
        is_ruled = any(rule.matches(name) for rule in self._recipe.tensors)
        ends_differ = _outer_settings(segments[0]) != _outer_settings(segments[-1])
        if ends_differ and not is_derived(name, tensor) and not is_ruled:
            self._findings.fault(
                f"{self._where('slices')}: The first and last slices differ, and it is unclear if "
                "these tensors come before or after the layers. Say so with `roles: {PART_OF_NAME: "
                "embedding}`, or `final_norm` or `head`.",
                name,
            )
        return True

    def _layer_jobs(
        self, stack: Stack, places: Sequence[InLayer], segments: Sequence[Segment]
    ) -> list[TensorJob]:
        """Give each new layer every tensor that any layer has, and note where it comes from."""
        rests = dict.fromkeys(place.rest for place in places)
        jobs: list[TensorJob] = []
        origins: list[tuple[Model, int]] = []
        for segment in segments:
            own = (x for x in segment.sources if x.model is self._inputs.reference_model)
            lead = next(own, segment.sources[0])
            for step, old_number in enumerate(lead.layers):
                position = gradient_position(step, len(lead.layers))
                jobs += _layer(stack, len(origins), rests, segment, step, position)
                origins.append((lead.model, old_number))
        self._origins.append((stack, origins))
        return [*jobs, *_uncounted_layers(stack, places, len(origins), segments[-1])]


def _layer(
    stack: Stack, number: int, rests: Iterable[str], segment: Segment, step: int, position: float
) -> Iterator[TensorJob]:
    """The layer `number` of the result, made from the layer `step` of each source's range."""
    for rest in rests:
        names = {source: stack.name(source.layers[step], rest) for source in segment.sources}
        # Such as T5's table of relative positions, which stays in the first layer.
        only_first = belongs_to_first_layer(rest) and not any(
            stack.name(1, rest) in source.model.tensors for source in names
        )
        if only_first:
            if number > 0:
                continue
            names = dict.fromkeys(names, stack.name(0, rest))
        yield TensorJob(stack.name(number, rest), segment, names, position)


def _uncounted_layers(
    stack: Stack, places: Iterable[InLayer], depth: int, last: Segment
) -> Iterator[TensorJob]:
    """Layers that the config does not count stay behind the others."""
    depths = {x: x.model.stacks.get(stack.prefix, stack).depth for x in last.sources}
    for place in places:
        if (extra := place.number - stack.depth) >= 0:
            names = {source: stack.name(own + extra, place.rest) for source, own in depths.items()}
            yield TensorJob(stack.name(depth + extra, place.rest), last, names)


def _has_an_input(job: TensorJob) -> bool:
    return any(name in source.model.tensors for source, name in job.input_names.items())


def _outer_settings(segment: Segment) -> list[object]:
    """What decides the result of a segment for a tensor outside the layers."""

    def settings(level: Level) -> Iterator[object]:
        for key, setting in level.parameters.items():
            yield key, [(entry.filter, entry.values[0]) for entry in setting.entries]

    sources = [(s.model, s is segment.base, *settings(s.level)) for s in segment.sources]
    return [sources, *settings(segment.levels[0])]
