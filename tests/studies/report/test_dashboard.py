import json
import math
import subprocess
import sys
from contextlib import contextmanager

import optuna
import pytest
from optuna_dashboard import get_note, save_note
from optuna_dashboard._custom_plot_data import get_plotly_graph_objects
from playwright.sync_api import expect

from dropout_decay.model.run import mean_losses
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.search.trials.notes import describe_study, describe_trial, draw_leaders
from tests.browser import needs_chromium, watched_page
from tests.studies.report.planted import BEST, HOSTILE, PROTOCOL, planted_losses, statics

PATIENCE = 60_000


def note_of(study_or_trial):
    return get_note(study_or_trial).replace("&emsp;", "")


def finish(study, schedule):
    trial, runs = study.ask(), [planted_losses(schedule, seed) for seed in (1, 3)]
    val = mean_losses(runs)
    attributes = schedule.definition() | {"train_loss": [loss - 1 if math.isfinite(loss) else None for loss in val]}
    trial.set_user_attr("dropout", schedule.dropout)
    finished = optuna.create_trial(value=val[-1], user_attrs=attributes, intermediate_values=dict(enumerate(val, 1)))
    describe_trial(trial, finished, PROTOCOL.stages)
    study.tell(trial, val[-1])
    draw_leaders(study)
    return trial


@contextmanager
def serving(*arguments):
    with subprocess.Popen([sys.executable, *arguments], stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(word for line in server.stderr for word in line.split() if word.startswith("http://"))
            assert address.startswith("http://127.0.0.1:")
            yield address
        finally:
            server.terminate()


def test_a_trials_note_has_its_rates_and_mean_losses():
    study = optuna.create_study()
    note = note_of(finish(study, Schedule("decay", BEST, ramp=0.5)))
    assert "| 5 | 32,000 | 0.000  | 4.0200 | 3.0200 |" in note and "| 1 | 2,000 | 0.400 ████ |" in note
    assert "` ramp ` | ` 0.5 `" in note
    assert "| diverged | diverged |" in note_of(finish(study, Schedule("wild", BEST, lr=1)))


def test_a_late_trial_has_a_note_only_if_it_takes_the_lead(monkeypatch):
    monkeypatch.setattr("dropout_decay.search.trials.notes.NOTED_TRIALS", 2)
    study = optuna.create_study()
    assert [bool(get_note(finish(study, of))) for of in statics(0.3, 0.5, 0.4, 0.2)] == [True, True, False, True]


def test_the_figure_of_the_leaders_stays_current():
    storage = optuna.storages.InMemoryStorage()
    study = optuna.create_study(storage=storage)

    def drawn():
        figures = get_plotly_graph_objects(storage.get_study_system_attrs(0)).values()
        return [trace["y"][0] for figure in figures for trace in json.loads(figure)["data"]]

    finish(study, Schedule("wild", BEST, lr=1))
    assert math.isinf(study.best_value) and drawn() == []
    for schedule in statics(0.7, 0.6, 0.5, 0.4, 0.3):
        finish(study, schedule)
    assert drawn() == [0.3, 0.4, 0.5, 0.6, 0.7]
    finish(study, *statics(0.2))
    assert drawn() == [0.2, 0.3, 0.4, 0.5, 0.6]


def test_a_studys_note_lists_what_differs_between_cells_and_keeps_a_readers_edits():
    study, cells = optuna.create_study(), {"a": {"lr": 0.1, "model": "x"}, "b": {"lr": 0.1, "model": "y"}}
    describe_study(study, cells, {"sampler": "guided", "knobs": {"ramp": None}})
    note = note_of(study)
    assert "| ` b ` | ` y ` |" in note and "| ` lr ` | ` 0.1 ` |" in note and "knobs" not in note
    save_note(study, "mine")
    describe_study(study, cells, {})
    assert get_note(study) == "mine"


@needs_chromium
def test_the_dashboard_shows_a_calibrations_studies(browser, calibration):
    command = ["-m", "dropout_decay", "dashboard", calibration.output_dir, "--port", "0"]
    with serving(*command) as address, watched_page(browser, address, 1500) as page:
        for searched in calibration.studies:
            expect(page.get_by_text(searched.name)).to_be_visible(timeout=PATIENCE)
        page.get_by_text(calibration.studies[0].name).click()
        leaders = page.locator("[id='user-defined-plot:leading-schedules']")
        expect(leaders.locator(".scatterlayer .trace")).to_have_count(5, timeout=PATIENCE)
        expect(page.get_by_text("final validation loss").first).to_be_attached()
        study_address = page.url
        page.goto(f"{study_address}/trials")
        expect(page.get_by_role("columnheader", name="training loss")).to_be_visible(timeout=PATIENCE)
        page.goto(f"{study_address}/note")
        expect(page.get_by_role("row", name="stream_token_caps")).to_contain_text("[200, 400, 1600]", timeout=PATIENCE)


@needs_chromium
@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_a_plain_dashboard_shows_names_as_text(browser, tmp_path):
    url, names = f"sqlite:///{tmp_path / 'study.db'}", [HOSTILE, "www.example.org ![x](x.png)"]
    describe_study(optuna.create_study(storage=url), {name: {} for name in names}, {})
    script = (
        "import sys, optuna_dashboard, wsgiref.simple_server as simple; "
        "server = simple.make_server('127.0.0.1', 0, optuna_dashboard.wsgi(sys.argv[1])); "
        "print(f'http://127.0.0.1:{server.server_port}/', file=sys.stderr); server.serve_forever()"
    )
    with serving("-c", script, url) as address, watched_page(browser, address) as page:
        page.goto(f"{address}dashboard/studies/1/note")
        expect(page.locator("table").first.locator("td code")).to_have_text(names, timeout=PATIENCE)
        assert page.locator("table img, table a").count() == 0
