"""Cut a classifier into a trunk, from an image to a grid of cells, and a head, from that grid to logits."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cfxlab.errors import UserError, format_suggestion, require, require_number
from cfxlab.models.adapters.adapter import is_close
from cfxlab.models.adapters.black_box import BlackBoxNetwork, ExportedNetwork
from cfxlab.models.classifier import Classifier
from cfxlab.models.fingerprint import create_probe_images
from cfxlab.models.graph.hooks import HookedHead, HookedTrunk, detect_layer_layouts
from cfxlab.models.graph.layout import FromCells, Layout, ToCells
from cfxlab.models.graph.tracing import TracedClassifier, optimize_for_inference
from cfxlab.utils.devices import use_strict_float32

# At a transformer's last block, the class token nearly determines the prediction, and a few patches can't change it.
HEAD_BLOCK_COUNT = 2
# An untraceable transformer is cut earlier, until swapping in all cells of another image covers this fraction of the
# difference between the logits of the two images.
MIN_SWAP_EFFECT = 0.6
MIN_LOGIT_CHANGE = 1e-3  # of a swap of all cells, relative to the largest logit difference between the images
MAX_CANDIDATE_COUNT = 64  # for each cutting strategy, because a candidate costs several forward passes
MIN_MERGED_GRID_SIDE = 12  # token grids of at least this size default to cells of 2×2 patches
TRANSPLANT_HINT = "Transplants (solver=transplant) need no cut."


class _Candidate(NamedTuple):
    """A trunk and a head, with the layout of the activation between them."""

    trunk: nn.Module
    head: nn.Module
    layout: Layout


@dataclass
class Cut:
    """A classifier in two parts. The head shares its layers with the classifier.

    Attributes:
        trunk: From images in [0, 1] to feature maps [n, d, rows, w].
        head: From those feature maps to logits.
        grid: The numbers of rows and columns of editable cells.
        layer: The name of the trunk's last layer, if the cut uses hooks.
    """

    trunk: nn.Module
    head: nn.Module
    grid: tuple[int, int]
    layer: str | None = None


@torch.inference_mode(False)
@torch.no_grad()
def cut_classifier(classifier: Classifier, images: Tensor | None = None) -> Cut:
    """Cut after the layer `classifier.spec.cut`, or by default after the last valid feature map.

    A cut is valid if `head(trunk(x))` equals the classifier's output, and if swapping cells changes that output. Both
    are verified on two probe images and on `images` [n, 3, height, width] in [0, 1].
    """
    require_layers(classifier)
    layer_names = [name for name, _ in classifier.network.named_modules()]
    layer_name = str(classifier.spec.cut or "")
    require(
        layer_name in layer_names,
        f"model.cut: {classifier.name} has no layer {layer_name!r}.{format_suggestion(layer_name, layer_names)}",
    )
    classifier.adapt()
    inputs = create_probe_images(classifier.preprocess.size).to(classifier.device)
    inputs = inputs if images is None else torch.cat([inputs, images])
    inputs = inputs.contiguous(memory_format=torch.channels_last)
    reasons = []
    with use_strict_float32():
        logits = classifier(inputs)
        require(logits.isfinite().all(), f"{classifier.name} gives NaN on ordinary images. Check its weights.")
        strategies = _iterate_graph_candidates(classifier, layer_name), _iterate_hook_candidates(classifier, layer_name)
        for candidate in chain.from_iterable(islice(strategy, MAX_CANDIDATE_COUNT) for strategy in strategies):
            has_class_token = candidate.layout.extra_token_count > 0
            require_min_effect = not layer_name and isinstance(candidate.head, HookedHead) and has_class_token
            reason = _find_rejection_reason(_create_cut(candidate, 1), inputs, logits, require_min_effect)
            if not reason:
                return _create_cut(candidate, _resolve_merge(classifier.spec.merge, candidate.layout))
            reasons.append(reason)
    reason = reasons[0] if reasons else "there is no grid of features that the image must pass through"
    if layer_name:
        raise UserError(
            f"model.cut: {classifier.name} can't be cut after {layer_name!r}: {reason}. Name another layer."
        )
    raise UserError(f"{classifier.name} can't be cut for cell swaps: {reason}. {TRANSPLANT_HINT}")


def require_layers(classifier: Classifier) -> None:
    """Raise a `UserError` for the model types that can never be cut. This needs no forward pass."""
    network = classifier.network
    if isinstance(network, BlackBoxNetwork):
        raise UserError(f"Cell swaps need a model's layers, and {network.description} exposes none. {TRANSPLANT_HINT}")
    if isinstance(network, ExportedNetwork) and network.batch_size:
        raise UserError(
            "Cell swaps need a model that takes any batch size, and this one was exported for a fixed one "
            f"({network.batch_size}). {TRANSPLANT_HINT}"
        )


def _resolve_merge(requested_merge: int | None, layout: Layout) -> int:
    height, width = layout.grid
    # A single patch of a transformer is too small to change the prediction, or to be interpretable.
    is_fine_grid = layout.kind == "tokens" and min(height, width) >= MIN_MERGED_GRID_SIDE
    merge = requested_merge or (2 if is_fine_grid and height % 2 == width % 2 == 0 else 1)
    require_number("model.merge", merge, 1, integer=True)
    require(height % merge == width % merge == 0, f"model.merge={merge} does not divide the {height}×{width} grid.")
    return merge


def _create_cut(candidate: _Candidate, merge: int) -> Cut:
    layout = candidate.layout
    return Cut(
        trunk=nn.Sequential(candidate.trunk, ToCells(layout, merge)).eval(),
        head=nn.Sequential(FromCells(layout, merge), candidate.head).eval(),
        grid=(layout.grid[0] // merge, layout.grid[1] // merge),
        layer=candidate.head.layer if isinstance(candidate.head, HookedHead) else None,
    )


def _find_rejection_reason(cut: Cut, images: Tensor, expected_logits: Tensor, require_min_effect: bool) -> str | None:
    """Return why `cut` is invalid, or None. With `require_min_effect`, the cells must outweigh the class token."""
    mismatch = "head(trunk(x)) differs from its output, as happens when later layers also use the image or earlier maps"
    try:
        maps = cut.trunk(images)
        logits = cut.head(maps.clone())
        swapped_maps = maps.clone()
        swapped_maps[:, :, : cut.grid[0]] = maps.roll(1, 0)[:, :, : cut.grid[0]]
        swapped_logits = cut.head(swapped_maps)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # user layers can raise any exception on unexpected inputs
        return mismatch
    # Logits are defined up to a constant, and inverting a softmax can change that constant.
    if not (is_close(logits, expected_logits) or is_close(logits.log_softmax(1), expected_logits.log_softmax(1))):
        return mismatch
    swap_difference = swapped_logits - logits
    image_difference = logits.roll(1, 0) - logits
    if swap_difference.abs().max() < MIN_LOGIT_CHANGE * image_difference.abs().max():
        return "no edit of its cells changes the output, as happens after the last block that feeds a class token"
    projection = (swap_difference * image_difference).sum()
    if require_min_effect and projection < MIN_SWAP_EFFECT * image_difference.square().sum():
        return "its class token determines the prediction before the cut"
    return None


def _iterate_graph_candidates(classifier: Classifier, layer_name: str) -> Iterator[_Candidate]:
    """Yield the cuts of the traced graph, best first. Yield none if the model is untraceable."""
    try:
        traced = TracedClassifier(classifier)
    except Exception:  # usually caused by Python control flow on tensors
        return
    nodes = traced.find_bottlenecks()
    class_token_nodes = [node for node in nodes if (layout := traced.layouts[node]) and layout.extra_token_count]
    if layer_name:
        nodes = [node for node in nodes if node is traced.find_output_node(layer_name)]
    elif class_token_nodes:
        branch_nodes = [node for node in class_token_nodes if len(node.users) > 1]  # two per block: attention and MLP
        last_node = (branch_nodes[-2 * HEAD_BLOCK_COUNT :] or class_token_nodes)[0]
        nodes = nodes[: nodes.index(last_node) + 1]
    for node in reversed(nodes):
        if layout := traced.layouts[node]:
            trunk = optimize_for_inference(traced.extract_subgraph(traced.nodes[0], node))
            yield _Candidate(trunk, traced.extract_subgraph(node, traced.result), layout)


def _iterate_hook_candidates(classifier: Classifier, layer_name: str) -> Iterator[_Candidate]:
    """Yield the cuts after whole layers, best first."""
    layouts = detect_layer_layouts(classifier)
    call_order = list(layouts)
    linear_names = [name for name in call_order if isinstance(classifier.network.get_submodule(name), nn.Linear)]
    for name in [layer_name] if layer_name else reversed(_list_layers_before_head_blocks(layouts)):
        if layout := layouts.get(name):
            unused_layers = [last for last in linear_names[-1:] if call_order.index(last) > call_order.index(name)]
            trunk = HookedTrunk(classifier, name, unused_layers)
            for use_full_batch in (False, True):
                yield _Candidate(trunk, HookedHead(classifier, name, use_full_batch), layout)


def _list_layers_before_head_blocks(layouts: dict[str, Layout | None]) -> list[str]:
    """List the layers before a transformer's last blocks, except those inside blocks. Without class token, list all."""
    names = list(layouts)
    numbered_names = [
        name
        for name, layout in layouts.items()
        if layout and layout.extra_token_count and name.split(".")[-1].isdecimal()
    ]
    blocks = [name for name in numbered_names if not any(name.startswith(f"{parent}.") for parent in numbered_names)]
    if not blocks:
        return names
    first_head_block = blocks[-HEAD_BLOCK_COUNT:][0]
    end_index = next(index for index, name in enumerate(names) if f"{name}.".startswith(f"{first_head_block}."))
    return [name for name in names[:end_index] if not name.startswith(tuple(f"{block}." for block in blocks))]
