"""`/v1/models`."""

from mortice.server.api.call import Call
from mortice.server.api.failures import Json
from mortice.server.api.routing import Dialect

dialect = Dialect()


def _card(call: Call) -> Json:
    return {
        "id": call.service.model_name,
        "object": "model",
        "created": call.service.created,
        "owned_by": "mortice",
        "max_model_len": call.frontend.context,
    }


@dialect.route("GET", "/v1/models")
async def list_models(call: Call) -> Json:
    return {"object": "list", "data": [_card(call)]}


@dialect.route("GET", "/v1/models/{model:path}")
async def get_model(call: Call) -> Json:
    call.check_model(call.request.path_params["model"])
    return _card(call)
