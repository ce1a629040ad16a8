"""Measure how often the screened search selects the exact search's edit on many heads, and how many edits it scores.

The small heads are trained for a few epochs on ResNet-18's last map of 20 CUB classes, of which they see the 64
channels that separate those classes best. The last two heads are the network's own layers.
"""

from collections import Counter
from dataclasses import replace
from itertools import groupby, islice

import torch
from timm.layers import AttentionPoolLatent, SqueezeExcite
from timm.models.convnext import ConvNeXtBlock
from timm.models.vision_transformer import Block
from torch import nn
from torchvision.models.resnet import BasicBlock

from benchmarks.harness import build_method
from cfxlab.cells.greedy import Greedy, Screened
from cfxlab.cells.objective import BonusInputs, CellLoss, select_allowed_pairs
from cfxlab.cells.query import Ask, Level, Outcome, Query, create_state
from cfxlab.cells.scoring.engine import Engine
from cfxlab.cells.scoring.query_cells import compute_cosines
from cfxlab.cells.search import log_p, rescore_exactly
from cfxlab.data.ordering import interleave_classes
from cfxlab.inference.feature_maps import FeatureMaps

SEED = 1  # it also selects the classes; screening was designed with seed 0, on `TUNING_HEADS`
CLASS_COUNT = 20
CHANNEL_COUNT = 64
CELL_COUNT = 49
EPOCHS = 8
BATCH_SIZE = 30
MAX_LEARNING_RATE = 0.01
TIE_TOLERANCE = 1e-5
MAX_EDITS = 4
SETTINGS = {"all pairs": (1, CellLoss()), "keep=0.2, λ₁=0.4": (0.2, CellLoss(lambda1=0.4))}


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class TokenEmbedding(nn.Module):
    """Project a feature map to a sequence of narrower tokens with position embeddings."""

    def __init__(self, width):
        super().__init__()
        self.project = nn.Linear(CHANNEL_COUNT, width)
        self.position_embedding = nn.Parameter(0.02 * torch.randn(CELL_COUNT, width))

    def forward(self, maps):
        return self.project(maps.flatten(2).transpose(1, 2)) + self.position_embedding


def _create_pool(pool_class=nn.AdaptiveAvgPool2d):
    return [pool_class(1), nn.Flatten()]


def _create_mlp(input_size, activation):
    return [nn.Linear(input_size, 128), activation(), nn.Linear(128, 128), activation()]


def _create_strided_block():
    shortcut = nn.Sequential(nn.Conv2d(CHANNEL_COUNT, CHANNEL_COUNT, 1, 2, bias=False), nn.BatchNorm2d(CHANNEL_COUNT))
    return BasicBlock(CHANNEL_COUNT, CHANNEL_COUNT, 2, shortcut)


def _compute_second_moments(maps):
    moments = maps.flatten(2) @ maps.flatten(2).transpose(1, 2)
    return 10 * nn.functional.normalize((moments.flatten(1) + 1e-3).sqrt())


# The layers before the last linear one.
SMALL_HEADS = {
    "average pool": lambda: [*_create_pool(), nn.Linear(CHANNEL_COUNT, 128)],
    "max pool": lambda: [*_create_pool(nn.AdaptiveMaxPool2d), nn.Linear(CHANNEL_COUNT, 128)],
    "ReLU MLP": lambda: [nn.Flatten(), *_create_mlp(CELL_COUNT * CHANNEL_COUNT, nn.ReLU)],
    "tanh MLP": lambda: [nn.Flatten(), *_create_mlp(CELL_COUNT * CHANNEL_COUNT, nn.Tanh)],
    "residual block": lambda: [BasicBlock(CHANNEL_COUNT, CHANNEL_COUNT), *_create_pool()],
    "strided block": lambda: [_create_strided_block(), *_create_pool()],
    "transformer block": lambda: [
        TokenEmbedding(16),
        Block(16, 1, mlp_ratio=2),
        Lambda(lambda x: x.mean(1)),
        nn.LayerNorm(16),
    ],
    "sigmoid MLP": lambda: [nn.Flatten(), *_create_mlp(CELL_COUNT * CHANNEL_COUNT, nn.Sigmoid)],
    "pool and GELU MLP": lambda: [*_create_pool(), *_create_mlp(CHANNEL_COUNT, nn.GELU)],
    "squeeze-excitation": lambda: [SqueezeExcite(CHANNEL_COUNT, 0.5), *_create_pool(), nn.Linear(CHANNEL_COUNT, 128)],
    "GeM pool": lambda: [Lambda(lambda x: (x.pow(3).mean((2, 3)) + 1e-6).pow(1 / 3)), nn.Linear(CHANNEL_COUNT, 128)],
    "bilinear pool": lambda: [nn.Conv2d(CHANNEL_COUNT, 24, 1), nn.ReLU(), Lambda(_compute_second_moments)],
    "attention pool": lambda: [TokenEmbedding(24), AttentionPoolLatent(24, num_heads=2)],
    "ConvNeXt block": lambda: [
        nn.Conv2d(CHANNEL_COUNT, 24, 1),
        ConvNeXtBlock(24, mlp_ratio=2, ls_init_value=1.0),
        *_create_pool(),
    ],
}
# The blocks of layer4 that stay in the trunk, and the side of the images. Both give a 7×7 grid.
RESNET_CUTS = {"ResNet-18 after layer4.0": (1, 224), "ResNet-18 after layer3": (0, 112)}
TUNING_HEADS = [*list(SMALL_HEADS)[:7], *RESNET_CUTS]


def _select_discriminative_channels(maps, labels):
    """Return the channels in which the class explains the largest fraction of the variance."""
    pooled = maps.mean((2, 3))
    means = torch.stack([pooled[labels == label].mean(0) for label in labels.unique()])
    return (means.var(0) / (pooled.var(0) + 1e-6)).topk(CHANNEL_COUNT).indices


def _train_head(layers, maps, labels):
    body = nn.Sequential(*layers).to(maps.device)
    head = nn.Sequential(*body, nn.Linear(body(maps[:2]).shape[1], CLASS_COUNT)).to(maps.device)
    batches = [batch for _ in range(EPOCHS) for batch in torch.randperm(len(maps)).split(BATCH_SIZE)]
    optimizer = torch.optim.AdamW(head.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, MAX_LEARNING_RATE, total_steps=len(batches))
    for batch in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(head(maps[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    return head.eval().requires_grad_(False)


def iterate_heads(split, seed, head_names):
    """Yield each head's name, the head, a function that loads a sample's map, and the label of its first logit."""
    first_label = seed * CLASS_COUNT
    features = split.features
    predictor = features.predictor
    network = split.classifier.network
    samples = [sample for sample in predictor.dataset.split("train") if 0 <= sample.label - first_label < CLASS_COUNT]
    maps = torch.cat(list(features.iterate_batches(samples)))
    labels = torch.tensor([sample.label - first_label for sample in samples], device=maps.device)
    channels = _select_discriminative_channels(maps, labels)
    for name in head_names:
        torch.manual_seed(seed)
        if name in SMALL_HEADS:
            head = _train_head(SMALL_HEADS[name](), maps[:, channels], labels)
            yield name, head, lambda sample: features.load([sample])[0][channels], first_label
        else:
            block_count, side = RESNET_CUTS[name]
            layers = *list(network.children())[:7], network.layer4[:block_count]
            trunk = nn.Sequential(split.classifier.normalize, *layers)
            preprocess = split.classifier.preprocess.with_size(side)
            trunk_maps = FeatureMaps(trunk, preprocess, predictor.dataset, predictor.store, predictor.device)
            head = nn.Sequential(network.layer4[block_count:], *_create_pool(), network.fc).eval()
            yield name, head, lambda sample: trunk_maps.load([sample])[0], 0


def iterate_queries(split, seed, head, load_map, first_label, distractor_count):
    """Yield a query and its maps for each test image. The target cycles through the three runner-up classes."""
    samples = interleave_classes(split.predictor.dataset.split("test"), seed)
    for index, sample in enumerate(sample for sample in samples if sample.label // CLASS_COUNT == seed):
        with torch.no_grad():
            ranked_classes = head(load_map(sample)[None])[0].argsort(descending=True)
        target = int(ranked_classes[1 + index % 3])
        distractors = (other for other in samples if other.label == first_label + target and other != sample)
        maps = list(map(load_map, (sample, *islice(distractors, distractor_count))))
        yield Query(maps.copy, CELL_COUNT, len(maps) - 1, target), maps


def _record_requests(search, scored_edits):
    """Forward the score requests of the coroutine `search`, and add the edits that it scores to `scored_edits`."""
    scores = None
    try:
        while True:
            request = search.send(scores)
            if request.level in (Level.ROUGH, Level.EXACT):
                scored_edits.update((request.state, pair) for pair in request.pairs.tolist())
            scores = yield request
    except StopIteration as stop:
        return stop.value


def compare_with_exact_edits(solver, table, edits, counts):
    """Follow the exact search's `edits` as a search coroutine, and add to `counts` what `solver` selects at each."""
    find_candidates = solver.create_candidate_finder(table)
    scored_edits = set()
    for step, edit in enumerate(edits):
        state = create_state(edits[:step])
        candidates = yield from _record_requests(find_candidates(state), scored_edits)
        rescoring = rescore_exactly(table, state, candidates, solver.recheck_policy)
        actual, (log_odds, _) = yield from _record_requests(rescoring, scored_edits)
        expected = table.pairs.searchsorted(edit[0] * table.shape[1] + edit[1])
        ((expected_log_odds, _),) = yield Ask(Level.EXACT, state, table.pairs[[expected]])
        regret = log_p(expected_log_odds) + table.bonus[expected] - log_p(log_odds) - table.bonus[actual]
        counts.update(steps=1, same=int(actual == expected), tied=int(actual != expected and regret < TIE_TOLERANCE))
        counts.update(pairs=len(table.open(state)))
    counts.update(scored=len(scored_edits))
    return Outcome(edits, False, [])


def iterate_exact_searches(split, seed, head_names):
    """Yield the head's name, the setting, the engine, the query, the table and the exact edits of each search."""
    for name, head, load_map, first_label in iterate_heads(split, seed, head_names):
        engine = None
        step_count = 0
        distractor_count = 2 if name in RESNET_CUTS else 5
        for query, maps in iterate_queries(split, seed, head, load_map, first_label, distractor_count):
            engine = engine or Engine(head, maps[0])
            shape = CELL_COUNT, query.source_count
            bonus_inputs = BonusInputs(shape, lambda: compute_cosines(maps).cpu().numpy(), None)
            for setting, (keep, loss) in SETTINGS.items():
                table = engine.create_table(bonus_inputs, select_allowed_pairs(bonus_inputs, keep), loss)
                edits = engine.run([(query, Greedy(keep, MAX_EDITS).search(table))])[0].edits
                if keep == 1:
                    step_count += len(edits)
                yield name, setting, engine, query, table, edits
            if step_count >= (
                30 if name in RESNET_CUTS else 100 if table.dense else 50
            ):  # fewer where a step is slower
                break


def _format_counts(counts_by_setting):
    summaries = []
    for setting, counts in counts_by_setting.items():
        ties = f" (and {counts['tied']} tied)" if counts["tied"] else ""
        scored_fraction = counts["scored"] / counts["pairs"]
        summaries.append(f"{counts['same']} of {counts['steps']}{ties}, scoring {scored_fraction:.1%} ({setting})")
    return "; ".join(summaries)


def run_head_agreement(options):
    split = build_method(options, "cub_goyal", options.cub, "model=resnet18").split
    totals = {setting: Counter() for setting in SETTINGS}
    for name, searches in groupby(
        iterate_exact_searches(split, SEED, [*SMALL_HEADS, *RESNET_CUTS]), key=lambda search: search[0]
    ):
        counts = {setting: Counter() for setting in SETTINGS}
        for _, setting, engine, query, table, edits in searches:
            # The smallest of these heads would otherwise not be screened at all.
            screened_table = replace(table, max_exhaustive_cost=0)
            search = compare_with_exact_edits(Screened(SETTINGS[setting][0]), screened_table, edits, counts[setting])
            (result,) = engine.run([(query, search)])
            assert not result.reason, result.reason
        totals = {setting: totals[setting] + counts[setting] for setting in SETTINGS}
        suffix = " (tuned on)" if name in TUNING_HEADS else ""
        yield f"Steps with the exact search's edit, {name}{suffix}: {_format_counts(counts)}"
    yield f"Steps with the exact search's edit, all heads: {_format_counts(totals)}"
