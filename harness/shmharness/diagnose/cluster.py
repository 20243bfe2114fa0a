"""A connection to a Kubernetes API server, for `doctor --pod` and the engine `kubernetes`.

The official client handles kubeconfig files, credentials and TLS. Objects are plain JSON, as in a
manifest, because the client's typed models are slow to load and to parse.
"""

import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import tenacity
import urllib3
import yaml

from shmharness.util.errors import CannotRunError

T = TypeVar("T")
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_CONNECT_SECONDS, _READ_SECONDS, _OUTAGE_SECONDS, _WARM_UP_SECONDS = 10, 60, 120, 10
_MAX_CONNECTIONS = 1024
_TRANSIENT = (0, 429, 500, 502, 503, 504)
_NAME = re.compile(r"[a-z0-9]([a-z0-9-]*[a-z0-9])?")


class ClusterError(CannotRunError):
    """A request failed. `status` is its HTTP status, or 0 if the server did not answer."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class Cluster:
    """One namespace of a cluster. Several threads may use it at once.

    It finds the cluster as kubectl does: in a kubeconfig, or else from inside a pod. A `resource`
    is a path such as "pods", "pods/NAME/log" or "jobs/NAME". Every method raises ClusterError.
    Once the server has answered, an outage is waited out, unless `cancelled` is set.
    """

    def __init__(self, context: str | None = None, namespace: str | None = None) -> None:
        try:
            import kubernetes
        except ImportError:
            how = "pip install '.[kubernetes]', in a clone of shmtransport"
            raise ClusterError(f"the Kubernetes client is not installed: {how}") from None
        self._client: Any = kubernetes
        settings = self._client.client.Configuration()
        self.context, default_namespace = _configure(self._client.config, settings, context)
        self.namespace, self.server = namespace or default_namespace, str(settings.host)
        if not _NAME.fullmatch(self.namespace):
            raise ClusterError(f"{self.namespace!r} is not the name of a namespace")
        settings.retries, settings.connection_pool_maxsize = False, _MAX_CONNECTIONS
        settings.keep_alive = True  # a silent stream then still notices a lost server
        self._api = self._client.client.ApiClient(settings)
        self.cancelled = threading.Event()
        self._has_answered, self._last_outage = False, -float("inf")

    def __str__(self) -> str:
        context = f"context {self.context}" if self.context else "this pod's cluster"
        return f"{context}, namespace {self.namespace}"

    def request(self, method: str, resource: str, body: Any = None, **query: Any) -> Any:
        """Send a request, and return its JSON. The resource "/version" is outside the namespace."""
        return json.loads(self.retry(lambda: b"".join(self._send(method, resource, body, query))))

    def log(self, pod: str, container: str, **query: Any) -> Iterator[bytes]:
        """Yield the lines of a container's log. It is not retried."""
        return self._send("GET", f"pods/{pod}/log", None, {"container": container, **query})

    def events(self, uid: str) -> list[Any]:
        """Return the events of the object with this uid, oldest first."""
        found = self.request("GET", "events", fieldSelector=f"involvedObject.uid={uid}")["items"]
        return sorted(found, key=lambda each: each.get("lastTimestamp") or each["eventTime"] or "")

    def execute(
        self,
        pod: str,
        container: str,
        command: list[str],
        seconds: float = _READ_SECONDS,
        stdin: bytes = b"",
    ) -> Iterator[bytes]:
        """Yield a command's standard output, as `kubectl exec` would. It is not retried.

        Raises CommandError if the command fails, and ClusterError after `seconds` of silence.
        """
        import websocket

        query = {"container": container, "command": command, "stdout": True, "stderr": True}
        query["stdin"] = bool(stdin)
        _, url, headers, *_ = self._serialize("GET", f"pods/{pod}/exec", None, query)
        streams, texts = self._client.stream.ws_client, {2: b"", 3: b""}  # errors, and the status
        try:
            url = streams.get_websocket_url(url)
            connection = streams.create_websocket(self._api.configuration, url, headers)
            try:
                connection.settimeout(seconds)
                if stdin:  # the command never sees the end of it
                    connection.send_binary(b"\0" + stdin)
                while frame := connection.recv():  # its first byte is its channel
                    if frame[0] in texts:
                        texts[frame[0]] = (texts[frame[0]] + frame[1:])[-4096:]
                    else:
                        yield frame[1:]
            finally:
                connection.shutdown()
        except websocket.WebSocketBadStatusException as error:
            raise self._refusal(error.status_code, error.resp_body or b"") from None
        except (websocket.WebSocketException, OSError) as error:
            if not texts[3]:
                raise self._outage(error) from None
        if not texts[3]:
            raise self._outage("it closed the connection")
        if (status := json.loads(texts[3]))["status"] != "Success":
            raise CommandError(status, texts[2].decode(errors="replace"))

    def retry(self, attempt: Callable[[], T]) -> T:
        """Call `attempt` until it no longer fails for a passing reason, and return its result."""
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(self.is_transient),
            stop=tenacity.stop_after_delay(_OUTAGE_SECONDS)
            | tenacity.stop_when_event_set(self.cancelled),
            wait=tenacity.wait_random_exponential(multiplier=0.5, max=4),
            reraise=True,
        )(attempt)

    def is_transient(self, error: BaseException) -> bool:
        """Return whether the same request may succeed later."""
        # A server that has just started forbids everything, until it has read the roles.
        is_starting = time.monotonic() < self._last_outage + _WARM_UP_SECONDS
        statuses = (*_TRANSIENT, 403) if is_starting else _TRANSIENT
        return self._has_answered and isinstance(error, ClusterError) and error.status in statuses

    def _serialize(self, method: str, resource: str, body: Any, query: dict[str, Any]) -> Any:
        group = "/apis/batch/v1" if resource.startswith("jobs") else "/api/v1"
        path = f"{group}/namespaces/{self.namespace}/{resource}"
        method, url, headers, *rest = self._api.param_serialize(
            method,
            resource if resource.startswith("/") else path,
            query_params=list(query.items()),
            header_params={"Content-Type": "application/json"},
            body=body,
            auth_settings=["BearerToken"],
            collection_formats={"command": "multi"},
        )  # a token's file often ends in a newline
        return method, url, {key: value.strip() for key, value in headers.items()}, *rest

    def _send(
        self, method: str, resource: str, body: Any, query: dict[str, Any]
    ) -> Iterator[bytes]:
        timeout = (_CONNECT_SECONDS, None if query.get("follow") else _READ_SECONDS)
        try:
            request = self._serialize(method, resource, body, query)
            response = self._api.call_api(*request, _request_timeout=timeout).response
            self._has_answered = True
            if (pause := response.headers.get("Retry-After", "")).isdecimal():
                self.cancelled.wait(min(int(pause), _READ_SECONDS))
            if response.status >= 300:
                raise self._refusal(response.status, response.data)
            yield from response
        except (urllib3.exceptions.HTTPError, OSError, self._client.client.ApiException) as error:
            raise self._outage(error) from None

    def _outage(self, error: object) -> ClusterError:
        self._last_outage = time.monotonic()
        why = " ".join(re.sub(r"^\w+Connection\(.*?\): ", "", str(error)).split())
        return ClusterError(f"the API server {self.server} does not answer ({self}): {why}")

    def _refusal(self, status: int, body: bytes) -> ClusterError:
        try:
            why = json.loads(body)["message"]
        except (ValueError, KeyError, TypeError):  # a proxy has answered
            why = body[:200].decode(errors="replace")
        hint = "; log in to the cluster again" * (status == 401)
        return ClusterError(f"the API server answered {status} ({self}): {why}{hint}", status)


class CommandError(ClusterError):
    """A command in a container failed. `code` is its exit status, or None if it did not start."""

    def __init__(self, status: Any, errors: str) -> None:
        super().__init__(errors.strip().rpartition("\n")[2] or status["message"], 400)
        has_exited = status.get("reason") == "NonZeroExitCode"
        self.code = int(status["details"]["causes"][0]["message"]) if has_exited else None


def _configure(config: Any, settings: Any, context: str | None) -> tuple[str | None, str]:
    """Fill in the client's settings. Return the context, if there is one, and its namespace."""
    paths = os.environ.get("KUBECONFIG") or "~/.kube/config"
    has_file = any(os.path.exists(os.path.expanduser(path)) for path in paths.split(os.pathsep))
    if not (has_file or (_OWN_NAMESPACE.exists() and not context)):
        raise ClusterError(f"there is no kubeconfig at {paths}; set KUBECONFIG, or run in a pod")
    try:
        if not has_file:
            config.load_incluster_config(settings)
            return None, _OWN_NAMESPACE.read_text().strip()
        # Of several files, kubectl takes the first one's current context; the client, the last's.
        merger = config.kube_config.KubeConfigMerger(paths)
        current = (each.get("current-context") for each in merger.config_files.values())
        context = context or next(filter(None, current), None)
        loader = config.kube_config.KubeConfigLoader(merger.config, context, config_base_path=None)
        loader.load_and_set(settings)
        if "as" in (loader._user or ()):  # the client would go on with the user's own rights
            raise ValueError("the Python client cannot impersonate a user, as `as` asks")
    except Exception as error:  # the client does not check a file before it reads it
        why = "it is not valid YAML" if isinstance(error, yaml.YAMLError) else error  # no secrets
        raise ClusterError(f"cannot use the kubeconfig {paths}: {why}") from None
    chosen = loader.current_context
    return chosen["name"], chosen["context"].get("namespace") or "default"
