"""Which rows a data set's name means."""

from pathlib import Path

import pytest

from tests.data.numbered import job_for, write_rows
from titanlite.data.reading.sources import training_sources, validation_sources
from titanlite.errors import JobError


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def files(*names):
    for name in names:
        write_rows(Path(name), [{"text": name}])


def read(*args, **sections):
    """The training rows' texts, then the validation rows'."""
    job = job_for(*args, **sections)
    training = training_sources(job)
    sources = [*training, *validation_sources(job, training)]
    return [[row.values["text"] for row in source.rows()] for source in sources]


def test_python_docs_are_the_standard_librarys_topics():
    from pydoc_data.topics import topics

    assert read("python_docs") == [list(topics.values())]


def test_a_folder_gives_its_data_files_in_order_and_stops_at_an_unknown_format():
    files("set/b.jsonl", "set/a/c.jsonl", "set/.git/d.jsonl", "set/README.md", "set/license.jsonl")
    Path("set/a/loop").symlink_to("..")
    assert read("set") == [["set/a/c.jsonl", "set/b.jsonl", "set/license.jsonl"]]
    files("set/e.xml")
    for name in ("set", "set/*"):
        with pytest.raises(JobError, match=r"no known format: set/e\.xml.*glob"):
            read(name)


def test_a_path_that_exists_is_never_read_as_a_glob():
    files("a[1].jsonl", "a1.jsonl", "a2.jsonl")
    assert read("a[1].jsonl") == [["a[1].jsonl"]]
    assert read("a[12].jsonl") == [["a1.jsonl", "a2.jsonl"]]


def test_rows_of_empty_cells_change_nothing():
    write_rows(Path("a.jsonl"), [{}, {"text": "a"}, {"text": None, "b": " "}, {"text": 0}])
    assert read("a.jsonl") == [["a", 0]]


def test_file_names_give_a_folders_splits():
    files("set/train-0.jsonl", "set/train/1.jsonl", "set/dev.jsonl", "set/test.jsonl")
    train = ["set/train-0.jsonl", "set/train/1.jsonl"]
    assert read("set", validation={"split": "test"}) == [train, ["set/test.jsonl"]]
    assert read("set", validation={"dataset": "set"}) == [train, ["set/dev.jsonl"]]
    files("set/more.jsonl")
    with pytest.raises(JobError, match=r"more.jsonl, whose name gives no split"):
        read("set")


def test_a_split_word_counts_only_beside_a_train_file_or_when_it_is_asked_for():
    data, questions = "two/data.jsonl", "two/dev-questions.jsonl"
    files("one/c4_test.jsonl", data, questions)
    assert read("c4_test", training={"dataset_path": "one"}) == [["one/c4_test.jsonl"]]
    assert read("two") == [[data, questions]]
    assert read("one", validation={"dataset": "two"})[1] == [data, questions]
    assert read("two", validation={"split": "validation"}) == [[data], [questions]]


def test_a_validation_file_in_the_training_folder_is_not_trained_on():
    files("set/a.jsonl", "set/held.jsonl")
    held = str(Path("set/held.jsonl").absolute())
    assert read("set", validation={"dataset": held}) == [["set/a.jsonl"], ["set/held.jsonl"]]
    with pytest.raises(JobError, match=r"no validation or test split.*validation.holdout"):
        read("set", validation={"dataset": "set"})


def test_data_encoding_reaches_the_reader_and_the_cache_key():
    Path("a.csv").write_bytes("text\ncafé €\n".encode("cp1252"))
    assert read("a.csv", data={"encoding": "windows-1252"}) == [["café €"]]
    names = ["cp1252", "windows-1252", "cp1251", "UTF8", None]
    jobs = [job_for("a.csv", data={"encoding": name} if name else {}) for name in names]
    keys = [training_sources(job)[0].content for job in jobs]
    assert keys[0] == keys[1] != keys[2] != keys[3] == keys[4]
    for name in ("ansi-ish", "zlib"):
        with pytest.raises(JobError, match="not a text encoding"):
            read("a.csv", data={"encoding": name})


def test_an_article_about_trains_is_not_a_split():
    files(
        "set/boats.txt", "set/cars.txt", "set/train-travel.txt", "set/test-drives.txt", "set/x.txt"
    )
    assert len(read("set")[0]) == 5


def test_a_single_file_has_no_split_to_validate_on():
    files("a.jsonl")
    with pytest.raises(JobError, match=r'no split "test".*validation.holdout'):
        read("a.jsonl", validation={"split": "test"})


def test_folders_from_save_to_disk():
    from datasets import Dataset, DatasetDict

    train, test = (Dataset.from_dict({"text": texts}) for texts in (["007", "b", "c"], ["d"]))
    DatasetDict(train=train, test=test).save_to_disk("splits")
    train.select([2, 0]).save_to_disk("one", num_shards=2)
    assert read("splits", validation={"split": "test"}) == [["007", "b", "c"], ["d"]]
    assert read("one") == [["c", "007"]]


@pytest.mark.parametrize("path", ["c4/en/c4-train.00000-of-01024.json", "c4/en", "c4"])
@pytest.mark.parametrize("name", ["c4", "c4_test"])
def test_dataset_path_says_where_c4_is(name, path):
    names = ["c4/en/c4-train.00000-of-01024.json", "c4/en/c4-validation.00000-of-00008.json"]
    files(*names, "c4/realnewslike/c4-train.00000-of-00512.json")
    sections = {
        "training": {"dataset_path": path},
        "validation": {"dataset": "c4_validation", "dataset_path": "c4"},
    }
    assert read(name, **sections) == [names[:1], names[1:]]
    assert training_sources(job_for(name, **sections))[0].streaming == (name == "c4")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("data/trian.jsonl", "not found"),
        ("date/train.jsonl", "not found"),
        ("data/trian", "not found"),
        ("data/*.csv", "not found"),
        ("python_doc", "not found.*python_docs"),
        ("empty", "holds no data files"),
    ],
)
def test_a_mistyped_path_is_not_looked_for_on_the_hub(name, message):
    files("data/train.jsonl", "empty/README.md")
    with pytest.raises(JobError, match=message):
        read(name)
