"""What each objective reads a row as, and whether a config's mappings give that."""

from minitune.config.settings import DataConfig, Source
from minitune.errors import UserError

ROW_FORMS = {
    **dict.fromkeys(["sft", "distill"], "answers"),
    **dict.fromkeys(["dpo", "orpo", "simpo", "reward"], "pairs"),
    **dict.fromkeys(["kto"], "labels"),
    **dict.fromkeys(["grpo", "on-policy distill"], "prompts"),
}


def check_mappings(data: DataConfig, objective: str) -> None:
    listed = [one for sources in (data.train, data.eval) if isinstance(sources, tuple) for one in sources]
    for source in [Source(""), *(one for one in listed if one.mapping)]:
        problem = _what_does_not_suit(data.of_source(source), objective)
        if problem and source.path:
            raise UserError(f"in the mapping of {source.path}, {problem.replace('data.', '')}")
        if problem:
            raise UserError(problem)


def _what_does_not_suit(data: DataConfig, objective: str) -> str | None:
    form = ROW_FORMS[objective]
    if data.chosen is not None and form not in ("pairs", "labels"):
        return f"data.chosen is set, and train.objective is {objective}. Set that to dpo, orpo, simpo, kto or reward."
    if data.label is not None and form != "labels":
        return f"data.label is set, and train.objective is {objective}. Set that to kto, or remove data.label."
    if form == "pairs" and data.response is not None:
        return (
            f"data.response is set, and train.objective is {objective}, which compares two answers. "
            "Set data.response=null, and if the columns are not `chosen` and `rejected`, map them in data.chosen "
            "and data.rejected."
        )
    if form != "answers" and data.text is not None:
        return f"data.text is set, and train.objective is {objective}, which needs a prompt. Set data.prompt."
    if form != "answers" and data.supervise == "all":
        return f"data.supervise is all, and train.objective is {objective}, which scores answers alone. Remove it."
    if form == "labels" and data.prompt is not None and data.response is None and data.label is not None:
        return "data.prompt is set, and nothing says where the answer is. Set data.response."
    if form == "answers" and data.prompt is not None and data.response is None:
        on_policy = " With no answers, set distill.on_policy=true." if objective == "distill" else ""
        return f"data.prompt is set and data.response is not. Set both, or neither.{on_policy}"
    return None
