"""Small datasets in LeRobot's two layouts. Every field of a frame shows that frame's number."""

import io
import json

import numpy as np
import pytest
import yaml

import replaysvc
from replaysvc import SpecError
from replaysvc.formats import Report, export_dataset, import_dataset, starter_file
from tests.formats.stored import transitions
from tests.harness import cli

av = pytest.importorskip("av")
pa = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")
Image = pytest.importorskip("PIL.Image")

FPS, LENGTHS = 30, (7, 19, 1, 12, 9)
STARTS = np.cumsum([0, *LENGTHS]).tolist()
TASKS = ("pick up the cube", "pose é 猫")
DEPTH = {"video.depth_min": 0.5, "video.depth_max": 7.5, "video.shift": 0.5, "video.use_log": True}
FEATURES = {
    "observation.images.top": {"dtype": "video", "shape": [3, 64, 96]},
    "observation.images.wrist": {"dtype": "image", "shape": [4, 6, 3]},
    "observation.state": {"dtype": "float32", "shape": [2, 2]},
    "action": {"dtype": "float32", "shape": [1]},
    "next.reward": {"dtype": "float32", "shape": [1]},
    "next.done": {"dtype": "bool", "shape": [1]},
    "next.truncated": {"dtype": "bool", "shape": [1]},
    "timestamp": {"dtype": "float32", "shape": [1]},
}


def stripes(number):
    """The number's bits, which survive a lossy codec."""
    bits = np.repeat(number >> np.arange(6) & 1, 16).astype(np.uint8)
    return av.VideoFrame.from_ndarray(np.tile(255 * bits[:, None], (64, 1, 3)))


def numbers_in(images):
    return ((images[:, 32, 8::16, 0] > 128) << np.arange(6)).sum(1).tolist()


def write_video(path, numbers, codec="libx264", frame=stripes, pixels="yuv420p", **options):
    """H.264 by default, whose frames are stored out of order, and far from a key frame."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, FPS, options={"g": "10", **options})
        context = stream.codec_context
        context.height, context.width, context.pix_fmt = 64, 96, pixels
        for number in numbers:
            container.mux(stream.encode(frame(number)))
        container.mux(stream.encode())


def png(number):
    file = io.BytesIO()
    Image.fromarray(np.full((4, 6, 3), number, np.uint8)).save(file, "PNG")
    return {"bytes": file.getvalue(), "path": "frame.png"}


def frames(episode):
    """Episodes 0 and 3 are done, and 3 by a time limit."""
    n = np.arange(STARTS[episode], STARTS[episode + 1])
    columns = {
        "observation.images.wrist": [png(x) for x in n],
        "observation.state": pa.array(
            [[[x, 0], [1, 2]] for x in n], pa.list_(pa.list_(pa.float32(), 2))
        ),
        "action": np.float32(-n),
        "next.reward": np.float32(n / 2),
        "next.done": (n == n[-1]) & (episode % 3 == 0),
        "next.truncated": (n == n[-1]) & (episode == 3),
        "timestamp": np.float32((n - n[0]) / FPS),
        "episode_index": np.full(len(n), episode),
        "task_index": np.full(len(n), episode % 2),
    }
    return pa.table(columns)


def write_table(path, table, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(table, path, **options)


def write_info(folder, **keys):
    file = folder / "meta/info.json"
    info = {"fps": FPS, "features": FEATURES, "chunks_size": 3, "splits": {"train": "0:5"}}
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else info) | keys))
    return f"lerobot:{folder}"


def create_v2(folder):
    for episode in range(5):
        write_table(folder / f"data/{episode // 3}/{episode}.parquet", frames(episode))
        video = folder / f"videos/{episode // 3}/observation.images.top/{episode}.mp4"
        write_video(video, range(STARTS[episode], STARTS[episode + 1]))
    (folder / "meta").mkdir()
    for name, lines in {
        "tasks": [{"task_index": i, "task": task} for i, task in enumerate(TASKS)],
        "episodes": [{"episode_index": i, "length": n} for i, n in enumerate(LENGTHS)],
    }.items():
        text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
        (folder / f"meta/{name}.jsonl").write_text(text, "utf-8")
    return write_info(
        folder,
        codebase_version="v2.1",
        data_path="data/{episode_chunk}/{episode_index}.parquet",
        video_path="videos/{episode_chunk}/{video_key}/{episode_index}.mp4",
    )


def create_v3(folder, task_column="task", change=lambda records: None, **video):
    """Data files and videos are split at different episodes, and row groups within them."""
    top, records = "videos/observation.images.top", []
    for index, episodes in enumerate([(0, 1), (2, 3, 4)]):
        table = pa.concat_tables(map(frames, episodes))
        write_table(folder / f"data/0/{index}.parquet", table, row_group_size=11)
    for index, (first, end) in enumerate([(0, 4), (4, 5)]):
        write_video(folder / f"{top}/0/{index}.mp4", range(STARTS[first], STARTS[end]), **video)
        for episode in range(first, end):
            record = {"episode_index": episode, "length": LENGTHS[episode]}
            record |= {"data/chunk_index": 0, "data/file_index": int(episode > 1)}
            record |= {f"{top}/chunk_index": 0, f"{top}/file_index": index}
            for key, at in (("from", episode), ("to", episode + 1)):
                record[f"{top}/{key}_timestamp"] = (STARTS[at] - STARTS[first]) / FPS
            records.append(record)
    change(records)
    for index, part in enumerate([records[:2], records[2:]]):
        write_table(folder / f"meta/episodes/0/{index}.parquet", pa.Table.from_pylist(part))
    tasks = pa.table({"task_index": [1, 0], task_column: TASKS[::-1]})
    write_table(folder / "meta/tasks.parquet", tasks)
    return write_info(
        folder,
        codebase_version="v3.0",
        data_path="data/{chunk_index}/{file_index}.parquet",
        video_path="videos/{video_key}/{chunk_index}/{file_index}.mp4",
    )


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    config = yaml.safe_load(starter_file(create_v3(tmp_path_factory.mktemp("first"))))
    with (
        replaysvc.serve(config, data_dir=tmp_path_factory.mktemp("data")) as server,
        replaysvc.connect(server.address, 60) as replay,
    ):
        yield replay


@pytest.fixture
def replay(client):
    client.clear("demos")
    return client


def assert_holds(replay, episodes):
    held = transitions(replay)
    n = np.concatenate([np.arange(STARTS[x], STARTS[x + 1]) for x in episodes])
    after = np.where(np.isin(n + 1, STARTS), n, n + 1)
    for observation, expected in ((held.observation, n), (held.next_observation, after)):
        assert numbers_in(observation["images.top"]) == expected.tolist()
        assert observation["images.wrist"][:, 3, 5, 2].tolist() == expected.tolist()
        assert observation["state"].tolist() == [[[x, 0], [1, 2]] for x in expected]
    assert (held.action.tolist(), held.reward.tolist()) == (np.c_[-n].tolist(), list(n / 2))
    assert held.discount.tolist() == (n != STARTS[1] - 1).tolist()
    tasks = [TASKS[x % 2].encode() for x in episodes for _ in range(LENGTHS[x])]
    assert held.extras["task"].tolist() == tasks


@pytest.mark.parametrize(
    "create",
    [
        create_v2,
        create_v3,
        lambda folder: create_v3(folder, "__index_level_0__", codec="libsvtav1", crf="10"),
    ],
    ids=["v2.1", "v3.0", "av1"],
)
def test_frames_line_up_with_their_states(create, replay, tmp_path):
    assert import_dataset(create(tmp_path), replay, "demos") == Report(5, sum(LENGTHS))
    assert_holds(replay, range(5))


def test_a_split_starts_in_the_middle_of_its_files(replay, tmp_path):
    create_v3(tmp_path)
    source = write_info(tmp_path, splits={"train": "0:3", "test": "3:5"})
    assert import_dataset(source, replay, "demos", split="test") == Report(2, 21)
    assert_holds(replay, [3, 4])
    assert "all the splits are read" in import_dataset(source, replay, "demos").notes[0]
    with pytest.raises(SpecError, match="did you mean 'train'"):
        starter_file(source, split="trian")


def test_damaged_episodes_are_named_and_can_be_skipped(replay, tmp_path):
    source, top = create_v2(tmp_path), "observation.images.top"
    (tmp_path / "data/0/0.parquet").write_text("version https://git-lfs.github.com/spec/v1")
    write_video(tmp_path / f"videos/0/{top}/1.mp4", range(STARTS[1], STARTS[2] - 1))
    (tmp_path / f"videos/0/{top}/2.mp4").write_text("#EXTM3U")
    write_table(tmp_path / "data/1/4.parquet", frames(4)[1:])
    arguments = "import", source, replay.server_address, "--table", "demos"
    done = cli(*arguments)
    summary, *causes = done.stderr.splitlines()
    assert (done.returncode, replay.tables()["demos"].size) == (2, 0)
    assert "has 4 bad episodes, so nothing was imported. Import the rest with --skip-bad" in summary
    assert [line.strip().replace(str(tmp_path), "")[:80] for line in causes] == [
        "episode 0: /data/0/0.parquet is damaged, or is a Git LFS pointer: Parquet magic ",
        f"episode 1: /videos/0/{top}/1.mp4 has no frame at 0.6000 s of th",
        f"episode 2: /videos/0/{top}/2.mp4 cannot be decoded: Invalid dat",
        "episode 4: /data/1/4.parquet has 8 of its frames, expected 9",
    ]
    done = cli(*arguments, "--skip-bad")
    assert done.stdout == "Imported 1 episode, 12 steps, into demos. Skipped 4 bad episodes.\n"
    assert_holds(replay, [3])


def test_a_short_video_borrows_no_frame_from_the_next_episode(replay, tmp_path):
    def shorten(records):
        records[1]["videos/observation.images.top/to_timestamp"] -= 1 / FPS

    source = create_v3(tmp_path, change=shorten)
    assert import_dataset(source, replay, "demos", skip_bad=True).bad_episodes == (1,)
    assert_holds(replay, [0, 2, 3, 4])


def test_a_depth_video_comes_in_the_unit_that_was_recorded(serve, tmp_path):
    def depth(number):
        codes = np.full((64, 96), 1365 * (number % 4), np.uint16)
        return av.VideoFrame.from_ndarray(codes, "gray12le")

    lossless = {"x265-params": "lossless=1:log-level=none"}
    create_v3(tmp_path, codec="libx265", frame=depth, pixels="gray12le", **lossless)
    info = DEPTH | {"video.pix_fmt": "gray12le", "depth_unit": "mm"}
    features = {"observation.images.top": {"dtype": "video", "shape": [64, 96, 1], "info": info}}
    source = write_info(tmp_path, features=features | {"talk": {"dtype": "language"}})
    replay = serve(starter_file(source))
    report = import_dataset(source, replay, "demos")
    assert report.notes == ("talk is left out: no table holds 'language'",)
    held = transitions(replay)
    depths = held.observation["images.top"][:, 0, 0, 0]
    np.testing.assert_allclose(depths, [500, 1500, 3500, 7500] * 12, rtol=1e-6)
    assert (held.action, held.reward.any(), held.discount.all()) == ((), False, True)


def test_bad_folders(tmp_path):
    with pytest.raises(SpecError, match=r"it has no meta/info\.json"):
        starter_file(f"lerobot:{tmp_path}")
    source = create_v2(tmp_path)
    for keys, message in [
        ({"features": {"action": {"dtype": "float32", "shape": [2]}}}, r"expected the shape \[2\]"),
        ({"features": {"force": {"dtype": "float32", "shape": [2]}}}, "it lacks force"),
        ({"data_path": "../{episode_index}.parquet"}, "outside the dataset"),
        ({"fps": None}, "lacks fps"),
        ({"codebase_version": "v1.6"}, "has codebase_version 'v1.6'"),
    ]:
        with pytest.raises(SpecError, match=message):
            starter_file(write_info(tmp_path, **keys))
    with pytest.raises(SpecError, match="can only be imported"):
        export_dataset(tmp_path, source, "demos")
