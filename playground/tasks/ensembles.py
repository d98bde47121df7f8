"""Builds the ensemble that the options of a request describe."""

from collections import defaultdict

from playground.engine.byte_ensemble import ByteEnsemble
from playground.engine.ensemble import Ensemble
from playground.engine.offset_ensemble import OffsetEnsemble
from playground.engine.token_ensemble import TokenEnsemble
from playground.models.model import Model
from playground.models.registry import ModelRegistry
from playground.protocol.errors import BadModel, BadRequest, UnknownModel, attribute_errors_to
from playground.protocol.options import Blending, ModelWeights
from playground.sampling.layout import MAX_MEMBERS

_MIN_STRENGTH, _MAX_STRENGTH = -1, 2


def create_ensemble(
    registry: ModelRegistry,
    options: Blending,
    allow_seq2seq: bool = False,
    replacing: Ensemble | None = None,
) -> Ensemble:
    """`replacing` is the ensemble of a running generation, whose vocabulary must be kept."""
    registry.limits.check("alternatives", options.alternatives)
    registry.limits.check("notes", len(options.notes or ""))
    registry.limits.check("direction", len(options.direction or ""))
    ensemble: Ensemble
    if options.base is not None or (options.direction or "").strip():
        ensemble = create_offset_ensemble(registry, options)
    else:
        ensemble = _create_blend(registry, options, allow_seq2seq, replacing)
    if replacing and ensemble.tokenizer.vocabulary_hash != replacing.tokenizer.vocabulary_hash:
        param = "models" if options.base is None else "base"
        raise BadRequest.for_option(param, "a generation cannot switch to another vocabulary.")
    return ensemble


def create_offset_ensemble(registry: ModelRegistry, options: Blending) -> OffsetEnsemble:
    """Without the option `base`, the first model is the base, and the others are its voices."""
    members, base_name = list(options.models or ()), options.base
    with attribute_errors_to("models" if base_name is None else "base"):
        if base_name is None:
            base_name = members.pop(0)[1] if members else registry.default_model.name
        base = registry.get_model(base_name)
    if (options.direction or "").strip() and not base.info.has_chat_template:
        raise BadRequest.for_option("direction", format_chat_template_error(registry, base))
    if not base.info.can_be_base:
        kind = "an instant voice" if base.voice_ngrams else "a sequence-to-sequence model"
        raise BadRequest.for_option("base", f"{base.name} is {kind}, so it cannot be a base.")
    strengths = _resolve_strengths(registry, base, members, bool(options.alternatives))
    references = {
        voice: _load_reference(registry, voice) for voice in strengths if not voice.voice_ngrams
    }
    return OffsetEnsemble(base, strengths, references, options)


def format_chat_template_error(registry: ModelRegistry, base: Model) -> str:
    infos = [model.info for model in registry.models.values()]
    names = ", ".join(info.name for info in infos if info.has_chat_template and info.can_be_base)
    advice = f"These have one: {names}." if names else "No loaded model has one."
    return f"it needs a base with a chat template, and {base.name} has none. {advice}"


def _resolve_strengths(
    registry: ModelRegistry, base: Model, members: ModelWeights, keeps_unweighted: bool
) -> dict[Model, float]:
    strengths: dict[Model, float] = defaultdict(float)
    for strength, name in members:
        with attribute_errors_to("models"):
            strengths[registry.get_model(name)] += strength
    for voice, strength in strengths.items():
        if strength and voice is base:
            raise BadRequest.for_option("models", f"{voice.name} is the base, and not a voice.")
        if strength and not voice.info.can_be_voice:
            reason = f"{voice.name} has no reference, so it cannot be a voice on a base."
            raise BadRequest.for_option("models", reason)
        if not _MIN_STRENGTH <= strength <= _MAX_STRENGTH:
            reason = f"on a base, a strength is from {_MIN_STRENGTH} to {_MAX_STRENGTH}"
            raise BadRequest.for_option("models", f"{reason}, and {voice.name} has {strength:g}.")
    voices = [voice for voice, strength in strengths.items() if strength]
    if len(voices) >= MAX_MEMBERS:
        raise BadRequest.for_option("models", f"a base takes at most {MAX_MEMBERS - 1} voices.")
    if keeps_unweighted:  # Zero-strength voices run only to report their logprobs.
        voices += [v for v in strengths if v.info.can_be_voice and v not in (base, *voices)]
    return {voice: strengths[voice] for voice in voices[: MAX_MEMBERS - 1]}


def _load_reference(registry: ModelRegistry, voice: Model) -> Model:
    assert voice.load_reference
    try:
        reference = voice.load_reference(registry.models.values())
    except (BadModel, UnknownModel) as error:
        raise type(error)(f"{voice.name} needs its reference. {error}", "models") from error
    if reference.tokenizer.vocabulary_hash != voice.tokenizer.vocabulary_hash:
        reason = f"{voice.name} and its reference {reference.name} have different vocabularies."
        raise BadRequest.for_option("models", reason)
    return reference


def _create_blend(
    registry: ModelRegistry, options: Blending, allow_seq2seq: bool, replacing: Ensemble | None
) -> Ensemble:
    all_weights = _resolve_weights(registry, options)
    weighted = [model for model, weight in all_weights.items() if weight]
    vocabularies = {model.tokenizer.vocabulary_hash for model in weighted}
    by_bytes = len(vocabularies) > 1 or isinstance(replacing, ByteEnsemble)
    for model in weighted:
        if model.network.is_seq2seq and (by_bytes or not allow_seq2seq):
            raise BadRequest.for_option(
                "models",
                f"{model.name} is a sequence-to-sequence model, which can "
                "only generate and answer, and blends only within its own vocabulary.",
            )

    # A zero-weight member runs only to report its logprobs, and only if the output is unchanged.
    unweighted = [
        model
        for model, weight in all_weights.items()
        if not (weight or model.network.is_seq2seq) and options.alternatives
        if by_bytes or model.tokenizer.vocabulary_hash in vocabularies
    ]
    members = {*weighted, *unweighted[: MAX_MEMBERS - len(weighted)]}
    weights = {model: weight for model, weight in all_weights.items() if model in members}
    return (ByteEnsemble if by_bytes else TokenEnsemble)(weights, options)


def _resolve_weights(registry: ModelRegistry, options: Blending) -> dict[Model, float]:
    is_product, weights = options.blend == "product", dict[Model, float]()
    if options.models == []:
        raise BadRequest.for_option("models", "without a base, it needs at least one model.")
    copies: dict[object, Model] = {}
    for weight, name in options.models or [(1, registry.default_model.name)]:
        with attribute_errors_to("models"):
            model = registry.get_model(name)
        if weight < 0 and not is_product:
            raise BadRequest.for_option(
                "models", f"{name} has a negative weight, which needs blend=product."
            )
        weights.setdefault(model, 0)
        # Copies of one model add up their weights. Otherwise +1 and −1 would not cancel, since
        # the blend clamps the minimum probability of a model with a negative weight.
        first_copy = copies.setdefault(model.fingerprint, model) if is_product and weight else model
        weights[first_copy] += weight
    if not any(weights.values()):
        raise BadRequest.for_option("models", "every weight is zero.")
    if sum(map(bool, weights.values())) > MAX_MEMBERS:
        raise BadRequest.for_option("models", f"a blend holds at most {MAX_MEMBERS}.")
    return weights
