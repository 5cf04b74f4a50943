import numpy as np
import pymongo
import pytest
from helpers import (
    RING_WALK_TASK,
    TINY_OVERRIDES,
    assert_same_weights,
    find_free_port,
    format_set_flags,
    read_directory_files,
    run_cli,
    train_tiny_run,
)
from servers import MongoServer

import retrodream
from retrodream import RunError, UserError
from retrodream.data.mongo import MongoStore
from retrodream.data.store import DirectoryStore
from retrodream.training.budget import Budget

PASSWORD, ENCODED_PASSWORD = "s3cr@t-word", "s3cr%40t-word"
SHORT_TIMEOUT_OPTION = "serverSelectionTimeoutMS=700"
TRAIN_ARGS = ["train", RING_WALK_TASK, "--workers", 1]


@pytest.fixture(scope="module")
def mongo_server(tmp_path_factory):
    server = MongoServer(tmp_path_factory.mktemp("mongo"))
    with pymongo.MongoClient(server.address) as client:
        client.admin.command("createUser", "ada", pwd=PASSWORD, roles=["root"])
    yield server
    server.stop()


@pytest.fixture
def database_address(mongo_server, tmp_path):
    return f"{mongo_server.address}/{tmp_path.name}"


@pytest.fixture(params=["directory", "mongodb"])
def store(request, tmp_path):
    store = (
        DirectoryStore(tmp_path / "data")
        if request.param == "directory"
        else MongoStore(request.getfixturevalue("database_address"), "data")
    )
    yield store
    store.close()


def test_store_lists_replaces_and_deletes_blobs(store):
    assert store.list_names() == []
    for name, content in [("b", b"old"), ("a", b""), ("b", b"new")]:
        store.write_blob(name, content)
    assert [(name, store.read_blob(name)) for name in store.list_names()] == [("a", b""), ("b", b"new")]
    store.delete_blob("b")
    store.delete_blob("b")
    assert store.list_names() == ["a"]
    with pytest.raises(KeyError):
        store.read_blob("b")


def test_store_accepts_a_blob_above_the_document_size_limit(store):
    content = np.random.default_rng(0).bytes(20 << 20)
    store.write_blob("large", content)
    assert store.read_blob("large") == content


def test_training_from_mongodb_equals_training_from_files(tmp_path, database_address):
    run = train_tiny_run(RING_WALK_TASK, tmp_path / "mongo", store=database_address)
    assert_same_weights(run, train_tiny_run(RING_WALK_TASK, tmp_path / "files"))
    assert not (run.path / "data").exists()


def test_runs_share_a_dataset_only_with_the_same_action_repeat(tmp_path, database_address):
    overrides = {"data.dataset": "shared"}
    train_tiny_run(RING_WALK_TASK, tmp_path / "writer", overrides, store=database_address, stages="collect")
    run = train_tiny_run(RING_WALK_TASK, tmp_path / "reader", overrides, store=database_address, stages="vision,memory")
    assert run.load_best_agent("memory")
    with pytest.raises(UserError, match="game.repeat = 1, not 2"):
        train_tiny_run(RING_WALK_TASK, tmp_path / "mismatched", overrides | {"game.repeat": 2}, store=database_address)


def test_password_appears_in_no_output_and_no_file(tmp_path, mongo_server):
    address = f"mongodb://ada:{ENCODED_PASSWORD}@127.0.0.1:{mongo_server.port}/secret?authSource=admin"
    flags = format_set_flags(TINY_OVERRIDES | {"evaluation.report": True})
    result = run_cli(*TRAIN_ARGS, "--preset", "debug", "--run", "run", "--store", address, *flags)
    assert result.exit_code == 0 and f"127.0.0.1:{mongo_server.port}/secret" in result.stderr
    for content in [result.stderr.encode(), *read_directory_files(tmp_path / "run").values()]:
        assert b"s3cr" not in content
    assert retrodream.evaluate("run", 1, quiet=True)["steps"] == 40


@pytest.mark.parametrize(
    "address",
    [
        "mongodb://ada:s3cr-wrong@127.0.0.1:{port}/db?authSource=admin",
        "mongodb://ada:s3cr@127.0.0.1:{closed_port}/db?" + SHORT_TIMEOUT_OPTION,
        "mongodb://ada:s3cr@t@127.0.0.1:{port}/db",
        "mongodb://ada:s3cr/t@127.0.0.1:{port}/db",
        "mongodb://ada:s3cr@127.0.0.1:{port}/db?nonsense=s3cr",
        "mongodb://ada:s3cr/db",
    ],
)
def test_password_appears_in_no_error(mongo_server, address, recwarn):
    result = run_cli(*TRAIN_ARGS, "--store", address.format(port=mongo_server.port, closed_port=find_free_port()))
    assert result.exit_code == 2 and "MongoDB" in result.stderr
    assert "s3cr" not in result.stderr + str([str(warning.message) for warning in recwarn])


def test_database_outage_stops_the_run_and_the_same_command_resumes_it(
    tmp_path, mongo_server, database_address, monkeypatch
):
    start_stage = Budget.start_stage

    def stop_database_before_policy_stage(budget, stage_name):
        if stage_name == "controller":
            mongo_server.stop()
        start_stage(budget, stage_name)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="repeat the command"):
        patch.setattr(Budget, "start_stage", stop_database_before_policy_stage)
        train_tiny_run(RING_WALK_TASK, tmp_path / "run", store=f"{database_address}?{SHORT_TIMEOUT_OPTION}")
    mongo_server.start()
    resumed = train_tiny_run(RING_WALK_TASK, tmp_path / "run", store=database_address)
    assert_same_weights(resumed, train_tiny_run(RING_WALK_TASK, tmp_path / "files"))
