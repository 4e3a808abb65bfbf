"""Runs kubedbt and its peers on one cluster, scheduler, image and Postgres, and prints the ratios.

QUICK=1 takes smaller projects and fewer samples. MODELS=n sets the size of the whole runs.
Name parts as arguments to run only those: parse, tasks, runs.
"""

import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks import chart, contenders, measures
from benchmarks.stage import Stage
from hack import envs
from hack.system import SetupError

OUT = Path(__file__).with_name("out")
QUICK = bool(os.environ.get("QUICK"))
SMALL, LARGE, HUGE = (20, 200, 200) if QUICK else (20, 1000, 3000)
RUN = int(os.environ.get("MODELS") or (5 if QUICK else 200))
SAMPLES = 3 if QUICK else 7
# Each ratio's numerator and denominator. The sizes in the names are those of a full run.
RATIOS = {
    "task_1000": (f"task cosmos {LARGE}", f"task ours {LARGE}"),
    "task_20": (f"task cosmos {SMALL}", f"task ours {SMALL}"),
    "task_growth": (f"task ours {HUGE}", f"task ours {SMALL}"),
    "task_growth_memory": (f"MiB ours {HUGE}", f"MiB ours {SMALL}"),
    "dag_parse_1000": (f"dag parse cosmos {LARGE}", f"dag parse ours {LARGE}"),
    "worker_parse_1000": (f"worker parse cosmos {LARGE}", f"worker parse ours {LARGE}"),
    "worker_parse_1000_cold": (f"worker parse cosmos {LARGE}", f"cold worker parse ours {LARGE}"),
    "run_200": (f"run cosmos {RUN}", f"run ours {RUN}"),
    "packed_vs_watcher_200": (f"run watcher {RUN}", f"run auto {RUN}"),
    "packed_vs_build_200": (f"run all {RUN}", f"run build {RUN}"),
}


class Bench:
    def __init__(self, stack: ExitStack) -> None:
        self.samples: dict[str, list[float]] = {}
        self._subjects: dict[int, contenders.Subject] = {}
        # So that no peer fails for the time that its DAG takes to import.
        self._stage = Stage(stack, envs.bench(), {"core.dagbag_import_timeout": 120})
        self._airflow = self._stage.airflow

    def subject(self, models: int, *, baked: bool = False) -> contenders.Subject:
        if models not in self._subjects:
            self._subjects[models] = contenders.publish(self._stage, models)
        if baked and not self._subjects[models].image:
            contenders.bake(self._subjects[models])
        return self._subjects[models]

    def record(self, name: str, samples: list[float]) -> None:
        self.samples[name] = samples
        spread = f"{min(samples):.3f} to {max(samples):.3f}, n={len(samples)}"
        print(f"{name:32} {median(samples):9.3f}  ({spread})", flush=True)

    def parse(self) -> None:
        def seconds(contender: str, task: str = "", cold: bool = False) -> list[float]:
            subject = self.subject(LARGE)
            return [
                measures.parse(self._airflow, subject, contender, task, cold=cold)["seconds"]
                for _ in range(SAMPLES // 2)
            ]

        self.record(f"cold worker parse ours {LARGE}", seconds("ours", "staging_0.run", cold=True))
        for contender in ("ours", "cosmos"):
            self.record(f"dag parse {contender} {LARGE}", seconds(contender))
            self.record(f"worker parse {contender} {LARGE}", seconds(contender, "staging_0.run"))

    def tasks(self) -> None:
        self._airflow.start()
        for models in sorted({SMALL, LARGE, HUGE}):
            with measures.pod_memory() as peaks:
                self.record(
                    f"task ours {models}",
                    measures.tasks(self._airflow, self.subject(models), "ours", SAMPLES),
                )
            # After those of `start` and the seed.
            self.record(f"MiB ours {models}", peaks[2:])
            if models <= LARGE:
                subject = self.subject(models, baked=True)
                self.record(
                    f"task cosmos {models}",
                    measures.tasks(self._airflow, subject, "cosmos", SAMPLES),
                )

    def runs(self) -> None:
        self._airflow.start()
        subject, tables = self.subject(RUN, baked=True), None
        for contender in ("build", "all", "auto", "ours", "cosmos", "watcher"):
            if contender == "watcher":  # Its sensors defer.
                self._airflow.start(["triggerer"])
            repeats = 3 if contender in ("build", "all") and not QUICK else 1
            walls, cpus = measures.whole_run(self._airflow, subject, contender, repeats)
            self.record(f"run {contender} {RUN}", walls)
            self.record(f"CPU of run {contender} {RUN}", cpus)
            built = subject.ours.database.tables()
            if built != (tables := tables or built) or len(built) != RUN + 1:
                raise SetupError(f"{contender} built other tables than `dbt build`.")

    def write(self) -> None:
        medians = {name: median(samples) for name, samples in self.samples.items()}
        ratios = {
            name: round(medians[a] / medians[b], 2)
            for name, (a, b) in RATIOS.items()
            if {a, b} <= medians.keys()
        }
        print()
        for name, ratio in ratios.items():
            print(f"{name:24} {ratio:7.2f}  {' / '.join(RATIOS[name])}")
        OUT.mkdir(exist_ok=True)
        (OUT / "summary.json").write_text(json.dumps(ratios, indent=2) + "\n")
        if f"task ours {SMALL}" in medians:
            (OUT / "task-time.svg").write_text(chart.svg(medians))
        (OUT / "samples.json").write_text(json.dumps(self.samples, indent=2) + "\n")


def main() -> None:
    with ExitStack() as stack:
        bench = Bench(stack)
        stack.callback(bench.write)
        parts = {"parse": bench.parse, "tasks": bench.tasks, "runs": bench.runs}
        for name in sys.argv[1:] or parts:
            parts[name]()


main()
