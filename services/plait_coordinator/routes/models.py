"""Using a finished job's model: predictions, and an embedding's vectors and neighbours."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from plait.api.schemas import Neighbor, Page, Vector
from plait_coordinator.routes.dependencies import CAN_READ, CoordinatorDep, find_job

if TYPE_CHECKING:
    from plait_coordinator.embedding import Embedding

router = APIRouter(prefix="/jobs/{id}", tags=["jobs"], dependencies=[CAN_READ])

T = TypeVar("T")
Node = Annotated[str, Query(description="The node's id, as the edge list has it.")]

_FILES = ("ids.txt", "embeddings.npy")


@router.get("/vector")
async def get_vector(coordinator: CoordinatorDep, id: str, node: Node) -> Vector:
    """A node's vector."""
    cells = await _look_up(coordinator, id, node, lambda embedding, row: embedding.vectors(row))
    return Vector(node=node, vector=cells[0].tolist())


@router.get("/neighbors")
async def list_neighbors(
    coordinator: CoordinatorDep, id: str, node: Node, k: Annotated[int, Query(ge=1, le=1000)] = 10
) -> Page[Neighbor]:
    """The `k` other nodes whose vectors have the highest cosine with a node's, best first."""
    nearest = await _look_up(
        coordinator, id, node, lambda embedding, row: embedding.nearest(row, k)
    )
    return Page(items=[Neighbor(node=name, similarity=cosine) for name, cosine in nearest])


async def _look_up(
    coordinator: CoordinatorDep, id: str, node: str, answer: Callable[["Embedding", int], T]
) -> T:
    if (state := find_job(coordinator, id).state.state) != "succeeded":
        raise HTTPException(409, f"job {id} has no embedding; it is {state}")
    artifacts = coordinator.store.blobs.named(id, "artifact")
    if not artifacts.keys() >= set(_FILES):
        raise HTTPException(422, f"the algorithm of job {id} makes no embedding")
    paths = [coordinator.store.folder.path(artifacts[name]) for name in _FILES]

    def read() -> T:
        from plait_coordinator.embedding import Embedding  # NumPy loads only if it is needed

        try:
            embedding = Embedding(*paths)
            if (row := embedding.find(node)) is None:
                raise HTTPException(404, f"the embedding of job {id} has no node {node!r}")
            return answer(embedding, row)
        except (ValueError, FileNotFoundError) as error:
            why = error if isinstance(error, ValueError) else "its files are gone"
            raise HTTPException(409, f"the embedding of job {id} cannot be read: {why}") from None

    return await run_in_threadpool(read)


# The predictor parses the body, so FastAPI does not know its form. `create_app` adds the schema.
_CONTENT = {"application/json": {"schema": {"$ref": "#/components/schemas/PredictRequest"}}}
_BODY = {"requestBody": {"required": True, "content": _CONTENT}}


@router.post("/predict", response_model=dict[str, list[Any]], openapi_extra=_BODY)
async def predict_rows(coordinator: CoordinatorDep, id: str, request: Request) -> Response:
    """A built-in model's outputs: `predictions` and others, each with an entry for every row."""
    body, store = await request.body(), coordinator.store
    job = coordinator.dispatcher.get(id)
    artifacts = store.blobs.named(id, "artifact") if job and job.state.state == "succeeded" else {}
    files = {name: str(store.folder.path(blob)) for name, blob in artifacts.items()}
    status, answer = await coordinator.predictor.ask(id, files, body)
    if status == 200:
        return Response(answer, media_type="application/json")
    if status != 204:
        raise HTTPException(status, answer.decode())
    if (state := (job or find_job(coordinator, id)).state.state) != "succeeded":
        raise HTTPException(409, f"job {id} has no model; it is {state}")
    raise HTTPException(422, f"the algorithm of job {id} makes no model to predict with")
