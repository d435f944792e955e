import json
import math
import re
import subprocess
import sys
from contextlib import contextmanager
from wsgiref.util import setup_testing_defaults
from xml.etree import ElementTree

import optuna
import pytest
from optuna_dashboard import get_note, save_note, wsgi
from optuna_dashboard._custom_plot_data import get_plotly_graph_objects
from playwright.sync_api import expect

from dropout_decay.model.run import mean_losses
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.search.trials.curves import Curves, as_svg, as_text
from dropout_decay.search.trials.notes import describe_study, describe_trial, draw_leaders
from dropout_decay.search.trials.pictures import with_pictures
from dropout_decay.search.trials.storage import StoredStudy, open_storage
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
    finished.number = study.tell(trial, val[-1]).number
    describe_trial(trial, finished, {"cell": PROTOCOL.stream_token_caps})
    draw_leaders(study)
    return trial


def trial_of(number, val, **attributes):
    trial = optuna.create_trial(
        value=val[-1], user_attrs={"dropout": BEST} | attributes, intermediate_values=dict(enumerate(val, 1))
    )
    trial.number = number
    return trial


def shared_trial():
    cells = {
        "small": {"dropout": [0.4] * 5, "val_loss": [6, 5, 4, 3, 2], "train_loss": [5, 4, 3, 2, 1]},
        HOSTILE: {"dropout": [0.2] * 5, "val_loss": [8, 7, 6, 5, 4], "train_loss": [7, 6, 5, 4, 3]},
    }
    return trial_of(0, [7, 6, 5, 4, 3], dropout=[0.4] * 5, train_loss=[6, 5, 4, 3, 2], cells=cells)


def stored_study(storage, name="cell", cells=None):
    """What a search writes through, and what a reader of the storage sees at once."""
    storage.write_soon = lambda write: write()
    stored = StoredStudy(storage, name, PROTOCOL.stages, cells or {"cell": {}}, {})
    return stored, optuna.load_study(study_name=name, storage=storage.trials)


def leaders_of(study):
    (figure,) = get_plotly_graph_objects(study._storage.get_study_system_attrs(study._study_id)).values()
    return json.loads(figure)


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


def test_the_winner_is_named_above_a_readers_edits_until_the_search_goes_on(tmp_path):
    trials = [trial_of(number, [5, 4 + number / 10]) for number in range(8)]
    with open_storage(tmp_path) as storage:
        stored, study = stored_study(storage)
        stored.show(trials[:7])
        stored.name_winner(0)
        assert get_note(study).startswith("**Trial 0 won.** It is both the dashboard's best trial and the report's")
        save_note(study, f"Before. {get_note(study)}After.")
        stored.name_winner(6)
        stored, study = stored_study(storage)
        stored.show(trials[:7])
        said, rest = get_note(study).split("\n\n", 1)
        assert said.startswith("**Trial 6 won.** The dashboard calls trial 0 the best")
        assert "4.0000, against 4.6000" in said and rest.startswith("Before. ### Trials") and rest.endswith("After.")
        figure = leaders_of(study)
        assert [line["name"] for line in figure["data"][:2]] == ["trial 6: 4.6000 (winner)", "trial 0: 4.0000"]
        assert "Trial 6 won, once fresh seeds" in figure["layout"]["title"]["text"] and study.user_attrs["winner"] == 6

        stored.show(trials)
        assert get_note(study) == rest and study.user_attrs["winner"] is None
        assert "won" not in (figure := json.dumps(leaders_of(study))) and "winner" not in figure


def test_a_winner_that_a_reader_marked_as_failed_is_still_named(tmp_path):
    with open_storage(tmp_path) as storage:
        stored, study = stored_study(storage)
        study.tell(study.ask(), state=optuna.trial.TrialState.FAIL)
        stored.show([trial_of(0, [4]), trial_of(1, [5])])
        stored.name_winner(0)
        assert get_note(study).startswith("**Trial 0 won.** The dashboard calls trial 1 the best")


def test_a_shared_trial_has_its_means_and_then_each_cell(tmp_path):
    with open_storage(tmp_path) as storage:
        stored, study = stored_study(storage, cells={"small": {}, HOSTILE: {"stream_token_caps": [7, 8, 9, 10, 11]}})
        stored.show([shared_trial()])
        _, means, small, other = note_of(optuna.Trial(study, study.trials[0]._trial_id)).split("#### ")
        assert leaders_of(study)["data"][0]["y"] == [0.3] * 5
    assert "| mean dropout | mean validation loss |" in means and "| 5 | 0.300 ███ | 3.0000 | 2.0000 |" in means
    assert small.startswith("` small `") and "| 5 | 32,000 | 0.400 ████ | 2.0000 | 1.0000 |" in small
    assert "onerror" in other and "| 5 | 11 | 0.200 ██ | 4.0000 | 3.0000 |" in other


@pytest.mark.parametrize(("name", "is_control"), [("cell, static control", True), ("cell", False)])
def test_a_static_control_says_that_it_is_one(tmp_path, name, is_control):
    with open_storage(tmp_path) as storage:
        stored, study = stored_study(storage, name)
        stored.show([trial_of(0, [4])])
        assert ("This study is the static control" in get_note(study)) == is_control
        assert leaders_of(study)["layout"]["title"]["text"].startswith("Static control") == is_control


def test_curves_are_drawn_to_scale_in_text_and_in_svg():
    lines = as_text(Curves([5, 5], [3, 3])).splitlines()
    assert (lines[2], lines[9]) == (f"5.000 |{'⠉' * 36} validation", f"3.000 |{'⡀⢀⠀' * 11}⡀⢀⢀ training")
    assert as_text(Curves([math.inf], [])) == "" and "training" not in as_text(Curves([4], []))
    picture = ElementTree.fromstring(as_svg(trial_of(0, [5, 4, math.inf], train_loss=[4, 3, None])))
    drawn = {line.get("class"): line.get("points") for line in picture.findall(".//{*}polyline")}
    assert drawn == {"validation": "60.0,50.0 230.0,132.5", "training": "60.0,132.5 230.0,215.0"}
    assert {"validation, diverged", "3", "5"} <= set(picture.itertext())
    shared = ElementTree.fromstring(as_svg(shared_trial()))
    assert [next(panel.itertext())[:26] for panel in shared] == ["Mean loss over the 2 cells", "small", HOSTILE[:26]]


def test_our_server_gives_each_trial_one_picture_and_keeps_what_a_reader_wrote(tmp_path, monkeypatch):
    monkeypatch.setattr("dropout_decay.search.trials.notes.NOTED_TRIALS", 1)
    with open_storage(tmp_path) as storage:
        stored, study = stored_study(storage)
        stored.show([trial_of(0, [4]), trial_of(1, [5])])

        def notes():
            request = {"PATH_INFO": "/api/studies/1"}
            setup_testing_defaults(request)
            (body,) = with_pictures(wsgi(storage.trials), storage.trials)(request, lambda *reply: None)
            return [trial["note"]["body"] for trial in json.loads(body)["trials"]]

        noted, late = notes()
        assert "(/curves/1.svg)\n\n| stage" in noted and "```" not in noted and late.endswith("(/curves/2.svg)\n\n")
        save_note(optuna.Trial(study, 1), f"{noted}Mine.")
        assert notes() == [f"{noted}Mine.", late]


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
        picture = page.get_by_alt_text("Validation and training loss by stage")
        expect(picture).to_have_js_property("naturalWidth", 420, timeout=PATIENCE)
        assert page.get_by_text("stages 1 to").count() == 0
        assert page.request.get(f"{address}curves/9999.svg").status == 404
        page.goto(f"{study_address}/note")
        expect(page.get_by_text(re.compile(r"Trial \d+ won"))).to_be_visible(timeout=PATIENCE)
        expect(page.get_by_role("row", name="stream_token_caps")).to_contain_text("[200, 400, 1600]", timeout=PATIENCE)


@needs_chromium
@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_a_plain_dashboard_draws_curves_and_shows_names_as_text(browser, tmp_path):
    url, names = f"sqlite:///{tmp_path / 'study.db'}", [HOSTILE, "www.example.org ![x](x.png)"]
    with open_storage(tmp_path) as storage:
        stored_study(storage, cells={name: {} for name in names})[0].show([shared_trial()])
    script = (
        "import sys, optuna_dashboard, wsgiref.simple_server as simple; "
        "server = simple.make_server('127.0.0.1', 0, optuna_dashboard.wsgi(sys.argv[1])); "
        "print(f'http://127.0.0.1:{server.server_port}/', file=sys.stderr); server.serve_forever()"
    )
    with serving("-c", script, url) as address, watched_page(browser, address) as page:
        page.goto(f"{address}dashboard/studies/1/note")
        expect(page.locator("table").first.locator("td code")).to_have_text(names, timeout=PATIENCE)
        assert page.locator("table img, table a").count() == 0
        page.goto(f"{address}dashboard/studies/1/trials")
        expect(page.locator("pre")).to_contain_text(
            re.compile("7.000.*validation.*training", re.DOTALL), timeout=PATIENCE
        )
        expect(page.locator("h4 code")).to_have_text(["small", HOSTILE])
