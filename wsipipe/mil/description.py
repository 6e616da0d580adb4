"""Says what was trained and how, for the methods section of a report."""

from collections.abc import Mapping
from typing import Any

from wsipipe.mil.config import is_blended
from wsipipe.mil.options import SURVIVAL_RATE, many_class_rate
from wsipipe.results import CLASS_TASKS, Task, counted

_AGGREGATORS = {
    "abmil": "attention-based MIL with {attention} attention (Ilse et al., 2018)",
    "transmil": "TransMIL (Shao et al., 2021)",
    "dsmil": "DSMIL (Li et al., 2021)",
    "clam": "{branches}-branch CLAM (Lu et al., 2021)",
    "mean": "{level}-level mean pooling",
    "max": "{level}-level max pooling",
    "custom": "a custom network, {custom_name}",
}
_CHECKPOINTS = {
    "loss": "the epoch with the lowest validation loss",
    "score": "the epoch with the best validation AUC or concordance",
    "last": "the last epoch",
    "average": "the mean of the weights over the last three quarters of the epochs",
}
_LOSSES: dict[Task, str] = {
    "classification": "cross-entropy",
    "ordinal": "the cross-entropy of lying above each step between classes",
    "regression": "a Huber loss",
    "survival": "Cox's partial likelihood",
}
LINEAR_MODELS: dict[Task, str] = {
    "classification": "logistic regression (C = 0.03, classes weighted equally)",
    "ordinal": "multinomial logistic regression (C = 0.03, classes weighted equally)",
    "regression": "ridge regression (with its penalty chosen by leaving one training slide out)",
    "survival": "ridge Cox regression (penalty 100)",
}


def describe(values: Mapping[str, Any], task: Task, custom_name: str = "", class_count: int = 0) -> str:
    """`values` are the hyperparameters as a model's card stores them."""
    if values["model"] == "linear":
        return f"Each slide's mean features were standardised and given to {LINEAR_MODELS[task]}."
    sentences = [_network(values, custom_name)]
    if values.get("cluster_weight") and values["model"] == "clam":
        sentences.append(f"Its clustering loss had the weight {values['cluster_weight']:g}.")
    if values["model"] == "mhim":
        sentences.append(f"Its consistency loss had the weight {values['consistency_weight']:g}.")
    if is_blended(values):
        sentences += _blend(values)
    sentences += [_on_whole_bags(values, task)] if "select_by" in values else _on_samples(values, task, class_count)
    return " ".join(sentences)


def _network(values: Mapping[str, Any], custom_name: str) -> str:
    is_mhim = values["model"] == "mhim"
    pooling = _AGGREGATORS[values["student" if is_mhim else "model"]].format(**values, custom_name=custom_name)
    if values.get("pool_deviation"):
        pooling += ", pooling the weighted mean and standard deviation"
    if is_mhim:
        pooling += f", trained with masked hard instance mining ({values['masks'].upper()}; Tang et al., 2023)"
    steps = ["standardised on the training slides"] if values["standardise"] else []
    if values.get("components"):
        steps.append(f"reduced to at most {values['components']} principal components")
    if not custom_name:
        steps.append(f"projected to {values['hidden']} dimensions")
    before = f"{', '.join(steps)} and " if steps else ""
    return f"Patch features were {before}aggregated by {pooling}."


def _on_samples(values: Mapping[str, Any], task: Task, class_count: int) -> list[str]:
    loss = _LOSSES[task]
    noise = ", with random noise added to the features" if values["bag_noise"] or values["tile_noise"] else ""
    sentences = [
        f"The network was trained on {loss} with AdamW ({_rates(values)}) for "
        f"{counted(values['epochs'], 'epoch')} or {counted(values['min_steps'], 'step')}, whichever was more, on "
        f"batches of {counted(values['bags_per_step'], 'slide')} with {values['sampled_tiles']} sampled patches "
        f"each{noise}. Its weights were averaged over the run, and predictions used every patch."
    ]
    if task in CLASS_TASKS and values["balance_classes"]:
        sentences.append("Classes were drawn in proportion to the square root of their number of patients.")
    if task == "survival":
        sentences.append(f"For survival, the learning rate was multiplied by {SURVIVAL_RATE}.")
    if task == "classification" and (rate := many_class_rate(class_count)) > 1:
        sentences.append(f"For {class_count} classes, the learning rate was multiplied by {rate:g}.")
    if values["detectors"] and values["components"]:
        sentences.append(
            "In folds whose training slides showed a focal finding, detectors of it raised both the chance that a "
            "patch was sampled and its attention, and training was faster and less noisy."
        )
    return sentences


def _rates(values: Mapping[str, Any]) -> str:
    schedule = " on a cosine schedule" if values.get("cosine_schedule") else ""
    dropout = f", dropout {values['dropout']:g}" if values.get("dropout") else ""
    return f"learning rate {values['learning_rate']:g}{schedule}, weight decay {values['weight_decay']:g}{dropout}"


def _loss_on_whole_bags(values: Mapping[str, Any], task: Task) -> str:
    if task == "survival":
        return f"the likelihood of discrete hazards in {values['time_bins']} bins of time"
    remarks = []
    if task in CLASS_TASKS and values["balance_classes"]:
        remarks.append("classes weighted equally")
    if task in CLASS_TASKS and values.get("label_smoothing"):
        remarks.append(f"label smoothing {values['label_smoothing']:g}")
    return _LOSSES[task] + (f" ({', '.join(remarks)})" if remarks else "")


def _on_whole_bags(values: Mapping[str, Any], task: Task) -> str:
    length = f"up to {values['epochs']} epochs" if values["patience"] else f"{values['epochs']} epochs"
    if values["min_steps"]:
        length += f" (more if needed to reach {values['min_steps']} steps)"
    sampled = values["sampled_tiles"]
    patches = f"at most {sampled} sampled patches each" if sampled else "all their patches"
    return (
        f"The network was trained on {_loss_on_whole_bags(values, task)} with Adam ({_rates(values)}) for {length}, on "
        f"batches of up to {counted(values['bags_per_step'], 'slide')} with {patches}; "
        f"{_CHECKPOINTS[values['select_by']]} was kept, and predictions used every patch."
    )


def _blend(values: Mapping[str, Any]) -> list[str]:
    sentences = []
    if values["bag_centring"] or values["damped_components"]:
        sentences.append(
            f"Before the projection, {values['bag_centring']:.0%} of each slide's mean was subtracted and the "
            f"{values['damped_components']} strongest principal components were damped."
        )
    if values["bag_noise"] or values["tile_noise"]:
        sentences.append("In training, random noise was added to the features.")
    if values["scorer"]:
        sentences.append(
            "Linear patch detectors, fitted first as matched filters, were added to the attention logits, and their "
            "smooth maximum was blended with the network's output by a weight chosen on the validation slides."
        )
    return sentences
