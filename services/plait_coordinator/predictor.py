"""Applies fitted models in a child process, one request at a time.

Parsing a large model or many rows holds the GIL, so a thread would still stall the event loop. A
process also takes only itself down if it runs out of memory. It starts with the first request, and
exits when its standard input closes. Each message, either way, is a line of JSON and then a body.
"""

import asyncio
import json
import signal
import sys
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from plait.api.schemas import PredictRequest
from plait.errors import InputError
from plait.spec.strict import explain

_MAX_CELLS = 1 << 25


class Predictor:
    """The coordinator's end of the pipes."""

    def __init__(self) -> None:
        self._child: asyncio.subprocess.Process | None = None
        self._lock = asyncio.Lock()

    async def ask(self, job: str, files: dict[str, str], body: bytes) -> tuple[int, bytes]:
        """An HTTP status, with the predictions as JSON or else the reason for refusing.

        `files` has the paths of the job's artifacts. Without a model among them, the request is
        only validated, and a valid one gets 204.
        """
        async with self._lock:
            if self._child is None or self._child.returncode is not None:
                self._child = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-P", "-m", __name__),
                    stdin=asyncio.subprocess.PIPE,
                    stdout=asyncio.subprocess.PIPE,
                )
            requests, answers = self._child.stdin, self._child.stdout
            assert requests is not None
            assert answers is not None
            try:
                requests.write(json.dumps([job, files, len(body)]).encode() + b"\n" + body)
                status, size = json.loads(await answers.readuntil())
                return status, await answers.readexactly(size)
            except asyncio.IncompleteReadError:
                await self.close()
                return 500, b"the process that predicts has crashed; see the coordinator's log"
            except BaseException:
                await self.close()  # Or the next request would get this one's answer.
                raise

    async def close(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            with suppress(ProcessLookupError):
                child.kill()
            await child.communicate()


def _answer(job: str, files: dict[str, str], body: bytes) -> tuple[int, str]:
    try:
        request = PredictRequest.model_validate(json.loads(body))
    except ValidationError as error:
        return 422, explain(error)
    except (ValueError, RecursionError) as error:
        return 422, f"the body is not JSON: {error}"
    if "model.json" not in files:
        return 204, ""
    # Imported here so that the coordinator itself loads neither Polars nor SciPy.
    from plait.fitted import Model, find_builtin
    from plait.predict import predict

    def read(name: str) -> bytes:
        if name not in files:
            raise FileNotFoundError(name)
        return Path(files[name]).read_bytes()

    try:
        model = Model(read)
        if (algorithm := find_builtin(model.algorithm)) is None:
            return 422, (
                f"{model.algorithm!r} is not built in, and the coordinator runs no other code; "
                "use `plait predict` where it is installed"
            )
        width = 0 if model.encoding.sparse else len(model.encoding.names)
        if len(request.rows) * width > _MAX_CELLS:
            return 413, f"this model takes {_MAX_CELLS // width:,} rows in a request"
        outputs = predict(model, request.rows, unknown=request.unknown, algorithm=algorithm)
    except FileNotFoundError:
        return 409, f"job {job} has no model: some of its files are gone"
    except InputError as error:
        return 422, str(error)
    return 200, json.dumps(outputs, separators=(",", ":"), allow_nan=False)


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the coordinator.
    requests, answers = sys.stdin.buffer, sys.stdout.buffer
    for line in requests:
        job, files, size = json.loads(line)
        status, text = _answer(job, files, requests.read(size))
        body = text.encode(errors="backslashreplace")
        answers.writelines([b"[%d, %d]\n" % (status, len(body)), body])
        answers.flush()


if __name__ == "__main__":
    _serve()
