"""Scores each lane's tokens against transformers in float32."""

import json
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import models
import torch
from client import Answer
from lanes import LANES
from transformers import AutoModelForCausalLM

# Of the mean error of a log-probability. One token alone can be far off, at a near tie in a router.
# More experts have more such ties: on the wide model, transformers in bfloat16 is off by 0.11.
LIMITS = {"bf16": 0.15, "fp8": 0.4, "wide": 0.3}


@torch.no_grad()
def _errors(model: Any, answers: list[Answer]) -> list[float]:
    """Feeds the server's own tokens back, as one near tie would part two greedy runs for good."""
    errors = []
    for answer in answers:
        prompt, tokens = answer["prompt"], answer["tokens"]
        logits = model(torch.tensor([prompt + tokens[:-1]]), logits_to_keep=len(tokens)).logits[0]
        logprobs = logits.log_softmax(-1)[range(len(tokens)), tokens]
        errors += (logprobs - torch.tensor(answer["logprobs"])).abs().tolist()
    return errors


def _faults_of(name: str, result: dict[str, Any], model: Any) -> Iterator[str]:
    lane = LANES[name]
    print(
        f"{name}: {' | '.join(result['announcements'])}\n  saw {', '.join(sorted(result['saw']))}"
    )
    if "error" in result:
        yield result["error"]
    if len(result["announcements"]) != 1:
        yield f"{len(result['announcements'])} lines say that ll_ep is active"
    if unseen := set(lane.shows) - set(result["saw"]):
        yield f"never saw {', '.join(sorted(unseen))}"
    if "metrics" in result and not result["metrics"]:
        yield "/metrics has nothing of ll_ep"
    if steps := result.get("timed"):
        # The rank whose experts end first waits for the others, and that counts as exchange.
        step_us, exchanges = statistics.median(step for step, _ in steps), [us for _, us in steps]
        least, *_, most = (f"{us:.0f} us ({us / step_us:.0%})" for us in sorted(exchanges))
        print(f"  a decode step's graph takes {step_us:.0f} us, and the exchange {least} to {most}")
    elif lane.is_timed:
        yield "no step was timed; run this lane alone"
    for step, answers in result["answers"].items():
        mean = statistics.fmean(_errors(model, answers))
        print(f"  {step}: mean error {mean:.3f}")
        if not mean <= LIMITS[lane.model]:
            yield f"{step} is off by {mean:.3f}"


def _faults_of_invariance(results: dict[str, Any]) -> Iterator[str]:
    """Other lanes form their batches differently from run to run, so their bits differ."""
    invariant = {n: result["answers"] for n, result in results.items() if "invariant" in n}
    answers = [answer for steps in invariant.values() for step in steps.values() for answer in step]
    firsts: dict[tuple[int, ...], Answer] = {}
    differing = sum(firsts.setdefault(tuple(a["prompt"]), a) != a for a in answers)
    if answers:
        print(f"{', '.join(invariant)}: {len(answers)} answers to {len(firsts)} prompts")
    if differing:
        yield f"{differing} invariant answers differ from an earlier one to the same prompt"


def _faults_of_judges(results: dict[str, Any], judges: dict[str, Any]) -> Iterator[str]:
    """The control, which spoils the judges: one that lacks every 16th expert must object."""
    batches = {LANES[n].model: r["answers"]["batch"] for n, r in results.items() if r["answers"]}
    for kind, answers in batches.items():
        for layer in judges[kind].model.layers:
            layer.mlp.experts.down_proj.data[3::16] = 0
        mean = statistics.fmean(_errors(judges[kind], answers))
        print(f"control in {kind}, with fewer experts: mean error {mean:.3f}")
        if mean <= LIMITS[kind]:
            yield f"the judge of {kind} does not miss those experts"


def judge(folders: Sequence[Path]) -> int:
    """A lane's result in a later folder replaces that in an earlier one."""
    results: dict[str, Any] = {}
    for folder in folders:
        results |= json.loads((folder / "results.json").read_text())
    with tempfile.TemporaryDirectory() as saved:
        kinds = {LANES[name].model for name in results}
        models.write(Path(saved), kinds, dequantized=True)
        judges = {
            k: AutoModelForCausalLM.from_pretrained(Path(saved, k), dtype="float32") for k in kinds
        }
    faults = [
        f"{name}: {fault}"
        for name, result in results.items()
        for fault in _faults_of(name, result, judges[LANES[name].model])
    ]
    faults += [*_faults_of_invariance(results), *_faults_of_judges(results, judges)]
    print(*(f"FAILED {fault}" for fault in faults) if faults else ["All lanes passed."], sep="\n")
    return bool(faults)
