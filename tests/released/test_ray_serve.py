"""A Ray Serve config file names the application and its deployments. .ci/ray has Ray installed."""

import importlib
import importlib.util

import pytest

MODULE = "treadle_api.ray_serve"


def test_the_module_is_where_it_was():
    assert importlib.util.find_spec(MODULE)


def test_the_application_and_its_deployments(tmp_path):
    """Building an application starts no Ray."""
    serve = pytest.importorskip("ray.serve", reason="Ray Serve is not installed")
    arguments = {"load-in-low-bit": "sym_int4", "data-parallel-size": 2, "max-replicas": 8}
    server = importlib.import_module(MODULE).application({"model": str(tmp_path), **arguments})
    deployment = server._bound_deployment
    bound = [*deployment.init_args, *deployment.init_kwargs.values()]
    inner = [each._bound_deployment.name for each in bound if isinstance(each, serve.Application)]
    assert deployment.name == "server"
    assert "engine" in inner
