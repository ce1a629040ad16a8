"""Time the exact and the screened cell search against the published algorithm, and compare their edits."""

from functools import partial

import numpy as np
import torch
import torchvision
from torch import nn

import cfxlab
from benchmarks.harness import build_method, run_in_subprocess, time_call
from cfxlab.cells.greedy import Greedy, Screened
from cfxlab.cells.objective import BonusInputs, CellLoss, select_allowed_pairs
from cfxlab.cells.query import Query, ScoreCache
from cfxlab.cells.scoring.engine import Engine
from cfxlab.cells.scoring.query_cells import compute_cosines
from cfxlab.cells.scoring.scorers import PlainScorer
from cfxlab.core.reference_index import ReferenceIndex, predict_classes
from cfxlab.data.ordering import interleave_classes
from cfxlab.inference.predictor import HeadPredictor
from cfxlab.utils.cache import compute_hash
from cfxlab.utils.devices import resolve_device

HEAD_NAMES = ("VGG", "ResNet")
CLASS_COUNT = 200
CELL_COUNT = 49
DISTRACTOR_COUNT = 20  # of the exact step
KEPT_FRACTION = 0.2  # of the cell pairs, in the exact step
WARMUP_EDIT_COUNT = 256
REPEAT_COUNT = 5
QUERY_COUNT = 64
QUERY_OFFSET = 260  # the screening constants were tuned on the queries before this index
REFERENCE_SAMPLE_SIZE = 2000  # edits; the reference scorer's cost is the same for each
HEAD_EPOCHS = 6
HEAD_BATCH_SIZE = 125


def create_vgg_head(class_count):
    layers = [nn.Linear(25088, 4096), nn.ReLU(), nn.Dropout(), nn.Linear(4096, 4096), nn.ReLU(), nn.Dropout()]
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(4096, class_count))


def run_reference_step(head, maps, target, pairs):
    """Run one step as published, which passes every allowed edit through the whole head."""
    maps = maps.to(next(head.parameters()).device)
    engine = Engine(head, maps[0], PlainScorer(head, maps[0]))
    query = Query(maps.unbind, CELL_COUNT, len(maps) - 1, target)
    table = engine.create_table(BonusInputs((CELL_COUNT, query.source_count), None, None), pairs, CellLoss())
    return engine.run([(query, Greedy(max_edits=1).search(table))])[0]


def _time_exact_step(options, head_name, is_reference):
    """Return the median seconds of a step, the seconds of the first call, and the step's edits."""
    torch.manual_seed(0)
    if head_name == "VGG":
        head = create_vgg_head(CLASS_COUNT)
        channel_count = 512
    else:
        network = torchvision.models.resnet50(num_classes=CLASS_COUNT)
        head = nn.Sequential(network.layer4[1:], network.avgpool, nn.Flatten(), network.fc)
        channel_count = 2048
    head = head.eval().to(resolve_device(options.device))
    maps = torch.randn(1 + DISTRACTOR_COUNT, channel_count, 7, 7).relu()
    aux = torch.randn(1 + DISTRACTOR_COUNT, 64, 7, 7)

    def run_step():
        if is_reference:
            shape = CELL_COUNT, DISTRACTOR_COUNT * CELL_COUNT
            bonus_inputs = BonusInputs(shape, lambda: compute_cosines(aux.unbind()).numpy(), None)
            return run_reference_step(head, maps, 1, select_allowed_pairs(bonus_inputs, KEPT_FRACTION))
        return cfxlab.swap_cells(
            head, maps[0], maps[1:], 1, query_aux=aux[0], distractor_aux=aux[1:], keep=KEPT_FRACTION, max_edits=1
        )

    warm_up = partial(run_reference_step, head, maps, 1, np.arange(WARMUP_EDIT_COUNT)) if is_reference else run_step
    first_seconds, _ = time_call(warm_up)
    runs = [time_call(run_step) for _ in range(1 if is_reference else REPEAT_COUNT)]
    return np.median([seconds for seconds, _ in runs]), first_seconds, runs[0][1].edits


def run_exact_step(options):
    for name in HEAD_NAMES:
        (reference_seconds, _, expected_edits), reference_peak = run_in_subprocess(
            _time_exact_step, options, name, True
        )
        (seconds, first_seconds, edits), peak = run_in_subprocess(_time_exact_step, options, name, False)
        yield (
            f"Exact step, {name} head: {reference_seconds / seconds:.1f}× ({seconds:.3f} s in {peak}; "
            f"plain {reference_seconds:.1f} s in {reference_peak}; first call with a head {first_seconds:.2f} s; "
            f"{'the same edit' if edits == expected_edits else 'ANOTHER EDIT'})"
        )


def _train_vgg_head(split):
    """Train a head of VGG-16's shape on ResNet-18's feature maps, which have the same shape, or load it."""
    torch.manual_seed(0)
    trunk = split.features.predictor
    samples = trunk.dataset.split("train")
    cache = trunk.store.cache
    head = create_vgg_head(len(split.classifier.classes)).to(trunk.device)
    maps = torch.cat(list(split.features.iterate_batches(samples)))
    labels = torch.tensor([sample.label for sample in samples], device=trunk.device)
    key = compute_hash("benchmark head", trunk.key, trunk.dataset.digest)
    if cached_weights := cache.get("tables", key):
        head.load_state_dict({name: torch.from_numpy(values) for name, values in cached_weights.items()})
        return head.eval().requires_grad_(False)
    optimizer = torch.optim.SGD(head.parameters(), lr=0.02, momentum=0.9, fused=True)
    for _ in range(HEAD_EPOCHS):
        for batch in torch.randperm(len(samples)).split(HEAD_BATCH_SIZE):
            optimizer.zero_grad()
            nn.functional.cross_entropy(head(maps[batch]), labels[batch]).backward()
            optimizer.step()
    head.zero_grad()
    cache.put("tables", key, {name: values.cpu().numpy() for name, values in head.state_dict().items()})
    return head.eval().requires_grad_(False)


def _load_cub_pairings(options, head_name):
    """Return the pairing store, and an iterator over CUB queries with the papers' targets and distractors."""
    model = "model=resnet18" if head_name == "VGG" else "model=resnet50"
    method = build_method(options, "cub_goyal", options.cub, model, "seed=7", f"distractors={options.distractors}")
    if head_name == "VGG":
        split = method.split
        split.head = _train_vgg_head(split)
        split.key = compute_hash("benchmark head", split.key)
        split.predictor = HeadPredictor(split.key, split.features.predictor, lambda x: split.head(x.movedim(3, 1)))
        predict = partial(predict_classes, split.predictor)
        method.examples = ReferenceIndex(method.dataset, split.classifier.classes, predict)
        method.targets = method.examples.create_target_selector("confusion", "test")

    def iterate_pairings():
        for request in method.requests(interleave_classes(method.dataset.split("test"), 7)[QUERY_OFFSET:]):
            if not request.skip:
                pairing = method.create_pairings([request])[0]
                pairing.query.scores = ScoreCache()  # discard the scores of earlier runs
                yield pairing

    return method.pairings, iterate_pairings()


def _time_screened_search(options, head_name):
    """Return the seconds per edit of a batched search, of one query per call, and of the reference."""
    store, all_pairings = _load_cub_pairings(options, head_name)
    head = store.split.head
    pairings = [next(all_pairings) for _ in range(QUERY_COUNT)]
    queries = [pairing.query for pairing in pairings]
    maps = [torch.stack(query.load_maps()) for query in queries]

    def search_single(index):
        return cfxlab.swap_cells(head, maps[index][0], maps[index][1:], queries[index].target, solver="screened")

    def search_batch():
        tables = [
            store.engine.create_table(bonus_inputs, select_allowed_pairs(bonus_inputs, 1), CellLoss())
            for bonus_inputs in map(store.create_bonus_inputs, pairings)
        ]
        return store.engine.run(
            [(query, Screened().search(table)) for query, table in zip(queries, tables, strict=True)]
        )

    search_single(0)  # packs the head's weights, as creating the store's engine did
    single_seconds, _ = time_call(lambda: [search_single(index) for index in range(QUERY_COUNT)])
    batch_seconds, results = time_call(search_batch)
    steps = [
        (query.source_count, step)
        for query, result in zip(queries, results, strict=True)
        for step in range(len(result.edits))
    ]
    pairs = np.linspace(0, CELL_COUNT * queries[0].source_count - 1, REFERENCE_SAMPLE_SIZE).astype(np.int32)
    sample_seconds, _ = time_call(lambda: run_reference_step(head, maps[0].contiguous(), queries[0].target, pairs))
    candidate_count = sum((CELL_COUNT - step) * (source_count - step) for source_count, step in steps)
    reference_seconds = sample_seconds / REFERENCE_SAMPLE_SIZE * candidate_count
    return [seconds / len(steps) for seconds in (batch_seconds, single_seconds, reference_seconds)]


def run_screened_speed(options):
    for name in HEAD_NAMES:
        (batch_seconds, single_seconds, reference_seconds), peak = run_in_subprocess(
            _time_screened_search, options, name
        )
        yield (
            f"Screened, {name} head: {reference_seconds / batch_seconds:,.0f}× in a batch, "
            f"{reference_seconds / single_seconds:,.0f}× one query a call ({1000 * batch_seconds:.0f} and "
            f"{1000 * single_seconds:.0f} ms an edit in {peak}; plain {reference_seconds:.0f} s)"
        )


def _count_agreeing_steps(options, head_name):
    """Return each setting's numbers of agreeing and of compared steps. A comparison ends at the first difference."""
    store, pairings = _load_cub_pairings(options, head_name)
    parts_loss = CellLoss(lambda2=0.51, tolerance=0.09)
    settings = {
        "all pairs": (1, CellLoss()),
        "all pairs, λ₂=0.51": (1, parts_loss),
        "keep=0.2, λ₂=0.51": (0.2, parts_loss),
    }
    counts = np.zeros((len(settings), 2), int)
    while counts[:2, 1].sum() < options.steps:
        pairing = next(pairings)
        bonus_inputs = store.create_bonus_inputs(pairing)
        for row, (keep, loss) in zip(counts, settings.values(), strict=True):
            table = store.engine.create_table(bonus_inputs, select_allowed_pairs(bonus_inputs, keep), loss)
            actual, expected = (
                store.engine.run([(pairing.query, solver.search(table))])[0].edits for solver in (Screened(), Greedy())
            )
            differences = (step for step in range(min(len(actual), len(expected))) if actual[step] != expected[step])
            agreeing_count = next(differences, len(expected))
            row += agreeing_count, min(agreeing_count + 1, len(expected))
    return dict(zip(settings, counts.tolist(), strict=True))


def run_screened_agreement(options):
    for name in HEAD_NAMES:
        counts, _ = run_in_subprocess(_count_agreeing_steps, options, name)
        summary = "; ".join(f"{agreeing} of {compared} ({setting})" for setting, (agreeing, compared) in counts.items())
        yield f"Screened, {name} head, steps with the exact search's edit: {summary}"
