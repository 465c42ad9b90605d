"""Train a small CenterPoint on simulated drives with each option in turn, and print a table."""

import argparse
from pathlib import Path

import boxwright as bw
from boxwright.detectors.recipes import load_recipe
from boxwright.detectors.trainer import train
from boxwright.engine.training.run_folder import RunFolder
from boxwright.layouts import score
from boxwright.layouts.nuscenes.simulated import simulate_nuscenes

BASELINE = ["model.double_angle=false", "train.epochs=8"]
SECOND_STAGE = ["model.second_stage.enabled=true", "train.epochs=6", "train.learning_rate=0.003"]
OPTIONS = {
    "iou": ["model.loss.iou_weight=1"],
    "diou": ["model.loss.diou_weight=1"],
    "direction": ["model.loss.direction_weight=0.2"],
    "iou-score": ["model.loss.iou_score_weight=1"],
    "warm-up": ["train.heat_until=0.25"],
}
ERRORS = "trans_err", "scale_err", "orient_err", "vel_err"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.options", description=__doc__)
    parser.add_argument("folder", type=Path, help="for the data and the runs, which are reused")
    folder = parser.parse_args().folder
    if not (data := folder / "data").exists():
        simulate_nuscenes(data, train=400, val=100)
    validation = bw.open_dataset(data, "val")

    def trained(name, changes=(), **options):
        if not RunFolder(folder / name).finished:
            recipe = load_recipe("centerpoint-nuscenes-small", [*BASELINE, *changes])
            train(recipe, data, folder / name, **options)
        return folder / name

    def report(name, run, flip=False):
        found = score(validation, bw.load(run, flip=flip).detect_all(validation)).summary
        figures = found["mean_ap"], found["nd_score"], found["mean_dist_aps"]["car"]
        figures += tuple(found["tp_errors"][error] for error in ERRORS)
        print(f"| {name} | {' | '.join(f'{value:.3f}' for value in figures)} |", flush=True)

    print("| Run | mAP | NDS | Car AP | Centre m | Scale | Heading rad | Velocity m/s |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    report("seed-0", first := trained("seed-0"))
    report("flip", first, flip=True)
    report("second-stage", trained("second-stage", SECOND_STAGE, first_stage=first))
    for name, changes in OPTIONS.items():
        report(name, trained(name, changes))
    for seed in 1, 2:
        report(f"seed-{seed}", trained(f"seed-{seed}", seed=seed))


if __name__ == "__main__":
    main()
