"""Run the benchmark cases. Each is a function of the command-line options that yields lines of results."""

import argparse
from functools import partial

from benchmarks import (
    best_setting,
    cell_search,
    composite_metrics,
    dataset_faults,
    families,
    head_agreement,
    latency,
    latent_solvers,
    masked_models,
    overhead,
    peak_memory,
    scaling,
    shortcut_detection,
    size_sweeps,
    spurious_imagenet,
    study_cost,
    throughput,
    transplant_cost,
    transplant_quality,
    transplant_size_sweeps,
    watermark,
)
from benchmarks.waterbirds import cases as waterbirds

CASES = {
    "exact": cell_search.run_exact_step,
    "screened": cell_search.run_screened_speed,
    "agreement": cell_search.run_screened_agreement,
    "heads": head_agreement.run_head_agreement,
    "best": best_setting.run_best_setting,
    "composite": composite_metrics.run_composite_metrics,
    "step": latent_solvers.run_step,
    "geodesic": latent_solvers.run_geodesic,
    "query": latent_solvers.run_query,
    "rsgd": latent_solvers.run_rsgd,
    "afhq": peak_memory.run_afhq,
    "ffhq": peak_memory.run_ffhq,
    "transplant": transplant_cost.run_transplant_cost,
    "masks": transplant_quality.run_mask_overlap,
    "transplant_birds": transplant_quality.run_birds,
    "transplant_leaves": transplant_quality.run_leaves,
    "throughput": throughput.run_throughput,
    "host": throughput.run_host_cost,
    "shortcuts": shortcut_detection.run_shortcuts,
    "shortcut_repairs": partial(shortcut_detection.run_shortcuts, with_repair=True),
    "masked_models": masked_models.run_masked_models,
    "audit": spurious_imagenet.run_audit_cost,
    "waterbirds_audit": waterbirds.run_audits,
    "waterbirds_baselines": waterbirds.run_baselines,
    "waterbirds_repair": waterbirds.run_repairs,
    "watermark": watermark.run_watermark_repair,
    "spurious_imagenet": spurious_imagenet.run_spurious_imagenet,
    "dataset_faults": dataset_faults.run_planted_faults,
    "leaf_duplicates": dataset_faults.run_leaf_duplicates,
    "dataset_check_cost": dataset_faults.run_check_cost,
    "study": study_cost.run_study_cost,
    "features": overhead.run_feature_extraction,
    "photo": overhead.run_single_image,
    "startup": overhead.run_startup,
    "first_answer": latency.run_first_result,
    "fit": latency.run_subsampled_fit,
    "two_jobs": latency.run_concurrent_jobs,
    "scaling": scaling.run_scaling,
    "families": families.run_families,
    "wide_photos": transplant_size_sweeps.run_transplant_sweep,
    "wide_cells": size_sweeps.run_cell_sweep,
    "wide_latent": size_sweeps.run_latent_sweep,
    "wide_studies": size_sweeps.run_study_sweep,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("scripts/benchmark")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--cub", help="CUB's directory; downloaded if a case needs it and it is not given")
    parser.add_argument("--mnist", help="the directory that contains MNIST/; likewise downloaded")
    parser.add_argument("--leaves", help="PlantVillage's directory, with a subdirectory for each class")
    parser.add_argument("--imagenet", help="a directory of ImageNet images, with train and val directories")
    parser.add_argument("--scenes", help="a directory of backgrounds, with forest and sea directories")
    parser.add_argument("--waterbirds", help="the metadata.csv of Waterbirds")
    parser.add_argument("--xrays", help="a directory of chest X-rays, with a subdirectory for each class")
    parser.add_argument("--plants", nargs="*", help="the shortcuts to inject; all by default")
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2], help="of the models for Waterbirds")
    parser.add_argument(
        "--rows", nargs="*", help="the rows of wide_photos, wide_cells or a Waterbirds case; all by default"
    )
    parser.add_argument("--work", help="a directory in which trained models and finished results are kept")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--queries", type=int, help="the number of queries of best, composite, masks and transplant_*")
    parser.add_argument("--distractors", type=int, default=20)
    parser.add_argument("--steps", type=int, default=200, help="the number of steps compared with the exact search")
    options = parser.parse_args()
    if unknown_cases := set(options.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown_cases)}")
    for name in options.cases or CASES:
        for line in CASES[name](options):
            print(line, flush=True)
