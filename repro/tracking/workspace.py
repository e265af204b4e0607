"""The wandb workspace's panels."""

from typing import Any

from repro.errors import UserError

# wandb draws only the first 10 runs of a panel unless told otherwise.
MAX_RUNS = 1000


def build_workspace(entity: str, project: str, group: str | None) -> Any:
    try:
        import wandb_workspaces.reports.v2 as panels
        import wandb_workspaces.workspaces as workspaces
    except ImportError as error:
        raise UserError('The dashboard needs an extra: pip install ".[dashboard]"') from error

    def lines(title: str, log_y: bool = False, **series: Any) -> Any:
        return panels.LinePlot(
            title=title, x="step", log_y=log_y, max_runs_to_show=MAX_RUNS, **series
        )

    def against_lr(title: str, key: str, log_y: bool = False) -> Any:
        x, y = panels.Config("peak_lr"), panels.SummaryMetric(key)
        return panels.ScatterPlot(title=title, x=x, y=y, log_x=True, log_y=log_y)

    columns = [panels.Config("variant"), panels.Config("peak_lr")]
    columns += [panels.SummaryMetric(key) for key in ("verdict", "at_risk", "cause", "final_loss")]
    sections = {
        "Loss against LR": [
            panels.MediaBrowser(title="By variant", media_keys=["figures/lr_sensitivity"]),
            against_lr("Final loss", "final_loss"),
            against_lr("Max attention logit", "max_attn_logit", log_y=True),
        ],
        "Verdicts": [
            panels.ParallelCoordinatesPlot(
                title="Verdict and cause",
                columns=[panels.ParallelCoordinatesPlotColumn(metric=column) for column in columns],
            ),
        ],
        "Attention": [
            lines("Max logit", True, y=["attention/max_logit"]),
            lines("Lowest entropy", y=["attention/min_entropy"]),
            lines("Max logit of each training batch", True, y=["max_logit"]),
            lines("Lowest entropy of each training batch", y=["min_entropy"]),
            lines("Max logit of each head", True, metric_regex=r"^max_logit/L\d+H\d+$"),
            lines("Entropy of each head", metric_regex=r"^entropy/L\d+H\d+$"),
        ],
        "Training": [
            lines("Loss", y=["loss"]),
            lines("Gradient norm", True, y=["grad_norm"]),
            lines("log Z", y=["probe/log_z"]),
            lines("Update RMS", y=["update_rms"]),
            lines("Gradient RMS over eps", True, metric_regex=r"^grad_over_eps/L\d+$"),
        ],
    }
    only_group = {"filters": workspaces.And(workspaces.Metric("Group") == group)} if group else {}
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name=f"repro: {group or 'all sweeps'}",
        sections=[workspaces.Section(name=n, panels=p, is_open=True) for n, p in sections.items()],
        settings=workspaces.WorkspaceSettings(x_axis="step", max_runs=MAX_RUNS),
        runset_settings=workspaces.RunsetSettings(**only_group),
    )
