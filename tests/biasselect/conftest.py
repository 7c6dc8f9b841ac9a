import pytest

from biasselect import BiasSelector, make_cohort
from biasselect.cli import main


@pytest.fixture(scope="session")
def cohort():
    return make_cohort()


@pytest.fixture(scope="session")
def data(cohort):
    """The arguments of `fit`."""
    return cohort.X, cohort.y, cohort.sites, cohort.groups


@pytest.fixture(scope="session")
def quick():
    """A selector that fits in a few hundredths of a second."""
    return BiasSelector("paper", max_evals=150, n_jobs=1)


@pytest.fixture(scope="session")
def files(cohort, tmp_path_factory):
    """A folder with features.npz, slides.csv, and a selection of them in selected/."""
    folder = tmp_path_factory.mktemp("cohort")
    cohort.save(folder)
    inputs = [str(folder / "features.npz"), "--labels", str(folder / "slides.csv")]
    main(["select", *inputs, "--out", str(folder / "selected"), "--max-evals", "200"])
    return folder


@pytest.fixture
def run(capsys):
    """Run a `biasselect` command, and return what it printed."""

    def run(*arguments):
        main([str(argument) for argument in arguments])
        return capsys.readouterr()

    return run


@pytest.fixture
def refused(run, capsys):
    """Run a `biasselect` command that must fail, and return its message."""

    def refused(*arguments):
        with pytest.raises(SystemExit) as stop:
            run(*arguments)
        assert stop.value.code
        return capsys.readouterr().err

    return refused
