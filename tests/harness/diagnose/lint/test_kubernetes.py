import json

import pytest
import yaml

from shmharness.diagnose.lint.linter import lint_files

MOUNT = "volumeMounts: [{name: shm, mountPath: /dev/shm}]"
GPU = "resources: {limits: {nvidia.com/gpu: 1}}"
NO_SIZE = "volumes: [{name: shm, emptyDir: {medium: Memory}}]"
MEMORY = NO_SIZE.replace("Memory", "Memory, sizeLimit: 8Gi")
HEAD = "apiVersion: v1\nkind: Pod\nmetadata: {name: train}\nspec:\n"


def pod(*lines):
    return HEAD + "".join(f"  {line}\n" for line in lines)


def container(*settings, name="main"):
    return "{" + ", ".join([f"name: {name}", "image: app", *filter(None, settings)]) + "}"


def containers(*settings):
    return f"containers: [{container(*settings)}]"


def limit(memory):
    return f"resources: {{limits: {{memory: {memory}}}}}" if memory else ""


def sized(size):
    return f"volumes: [{{name: shm, emptyDir: {{medium: Memory, sizeLimit: {size}}}}}]"


@pytest.mark.parametrize(
    ("version", "kind", "path"),
    [
        ("v1", "Pod", "spec"),
        ("v1", "PodTemplate", "template.spec"),
        ("v1", "ReplicationController", "spec.template.spec"),
        ("apps/v1", "Deployment", "spec.template.spec"),
        ("apps/v1", "StatefulSet", "spec.template.spec"),
        ("apps/v1", "DaemonSet", "spec.template.spec"),
        ("apps/v1", "ReplicaSet", "spec.template.spec"),
        ("batch/v1", "Job", "spec.template.spec"),
        ("batch/v1", "CronJob", "spec.jobTemplate.spec.template.spec"),
        ("batch.volcano.sh/v1alpha1", "Job", "spec.tasks.[].template.spec"),
        ("kubeflow.org/v1", "PyTorchJob", "spec.pytorchReplicaSpecs.Worker.template.spec"),
        ("kubeflow.org/v2beta1", "MPIJob", "spec.mpiReplicaSpecs.Worker.template.spec"),
        ("jobset.x-k8s.io/v1", "JobSet", "spec.replicatedJobs.[].template.spec.template.spec"),
        ("x-k8s.io/v1", "LeaderWorkerSet", "spec.leaderWorkerTemplate.workerTemplate.spec"),
        ("serving.kserve.io/v1beta1", "InferenceService", "spec.predictor"),
        ("ray.io/v1", "RayCluster", "spec.workerGroupSpecs.[].template.spec"),
    ],
)
@pytest.mark.parametrize("in_list", [False, True])
def test_every_kind_that_holds_a_pod_as_json(write, version, kind, path, in_list):
    body = yaml.safe_load(f"{containers(MOUNT)}\nvolumes: [{{name: shm, emptyDir: {{}}}}]")
    for key in reversed(path.split(".")):
        body = [body] if key == "[]" else {key: body}
    body |= {"apiVersion": version, "kind": kind, "metadata": {"name": "train", "x": "🚀"}}
    if in_list:
        body = {"apiVersion": "v1", "kind": "List", "items": [body]}
    text = json.dumps(body, indent="\t")
    [found] = lint_files([write("job.json", text.encode())]).findings
    assert found.evidence.startswith(f"In {kind} train, ")
    assert '"emptyDir"' in text.splitlines()[found.line - 1]


@pytest.mark.parametrize(
    ("volume", "size"),
    [
        ("emptyDir: {}", None),
        ("emptyDir: null", None),
        ("emptyDir: {sizeLimit: 8G}", "8G"),
        ("emptyDir: {medium: '', sizeLimit: 1Gi}", "1Gi"),
        ("emptyDir: {medium: memory, sizeLimit: 4Gi}", "4Gi"),
        ("emptyDir: {medium: MEMORY}", None),
        ("emptyDir: {}, medium: Memory, sizeLimit: 3Gi", "3Gi"),
    ],
)
def test_volume_that_is_not_in_memory(check, pasted, volume, size):
    mount = "volumeMounts: [{name: dshm, mountPath: /dev/shm/}]"
    volumes = f"volumes: [{{name: dshm, {volume}}}]  # <- setting-ignored certain"
    [found] = check(pod(containers(mount, GPU), volumes))
    empty_dir = {"medium": "Memory", "sizeLimit": size or "2Gi"}
    assert pasted(found) == {"volumes": [{"name": "dshm", "emptyDir": empty_dir}]}


@pytest.mark.parametrize(("memory", "size"), [("32Gi", "32Gi"), ("100Mi", "2Gi")])
def test_disk_with_no_size_is_replaced_by_as_much_as_the_limit(check, pasted, memory, size):
    volumes = "volumes: [{name: shm, emptyDir: {}}]  # <- setting-ignored certain"
    [found] = check(pod(containers(MOUNT, limit(memory)), volumes))
    assert pasted(found)["volumes"][0]["emptyDir"]["sizeLimit"] == size


def test_volume_on_storage(check):
    claim = "volumes: [{name: shm, persistentVolumeClaim: {claimName: a}}]"
    assert len(check(pod(containers(MOUNT), f"{claim}  # <- setting-ignored possible"))) == 1


@pytest.mark.parametrize(
    ("size", "mark", "mended"),
    [
        ("512m", "too-small", "512Mi"),
        ("512", "too-small", "512Mi"),
        ("'16'", "too-small", "16Gi"),
        ("1GB", "setting-ignored", "1Gi"),
        ("1g", "setting-ignored", "1Gi"),
        ("2GiB", "setting-ignored", "2Gi"),
        ("2 Gi", "setting-ignored", "2Gi"),
        ("64K", "setting-ignored", "64Ki"),
    ],
)
def test_unit_that_means_something_else(check, pasted, size, mark, mended):
    [found] = check(pod(containers(MOUNT), f"{sized(size)}  # <- {mark} certain"))
    assert pasted(found) == {"sizeLimit": mended}


@pytest.mark.parametrize(
    "size", ["1Gi", "1.5Gi", "512M", "1e9", "1073741824", "1181116006400m", "$S", "'{{s}}'"]
)
def test_good_sizes(check, size):
    assert check(pod(containers(MOUNT, limit("2Gi")), sized(size))) == []


def test_unit_of_the_memory_limit(check, pasted):
    line = containers(MOUNT, limit("900m")) + " # <- memory-limit certain"
    [found] = check(pod(line, sized("100Mi")))
    assert pasted(found) == {"memory": "900Mi"}


@pytest.mark.parametrize(
    ("main", "other", "other_mounts", "of_pod", "is_above"),
    [
        ("4Gi", "16Gi", False, None, True),
        ("4Gi", None, False, None, True),
        ("8G", None, False, None, True),
        ("9Gi", "1Gi", False, None, False),
        (None, "1Gi", False, None, False),
        ("4Gi", "5Gi", True, None, False),
        ("4Gi", "2Gi", True, None, True),
        ("4Gi", None, True, None, False),
        (None, None, False, "6Gi", True),
        (None, None, False, "9Gi", False),
    ],
)
def test_which_limit_applies(check, main, other, other_mounts, of_pod, is_above):
    both = [container(MOUNT, limit(main)), container(MOUNT * other_mounts, limit(other), name="b")]
    mark = "  # <- memory-limit likely" * is_above
    findings = check(pod(f"containers: [{', '.join(both)}]", limit(of_pod), sized("8Gi") + mark))
    assert len(findings) == is_above


@pytest.mark.parametrize(("policy", "is_above"), [("", True), ("restartPolicy: Always", False)])
def test_sidecar_adds_to_the_pods_limit_and_an_init_container_does_not(check, policy, is_above):
    init = f"initContainers: [{container(MOUNT, limit('5Gi'), policy, name='first')}]"
    mark = "  # <- memory-limit likely" * is_above
    assert len(check(pod(containers(MOUNT, limit("4Gi")), init, sized("8Gi") + mark))) == is_above


def test_raised_limit_holds_the_program_and_the_volume(check, pasted):
    [found] = check(
        pod(containers(MOUNT, limit("4Gi")), sized("8Gi") + "  # <- memory-limit likely")
    )
    assert pasted(found) == {"resources": {"limits": {"memory": "12Gi"}}}


@pytest.mark.parametrize(
    ("resources", "confidence"),
    [
        ("limits: {nvidia.com/gpu: 1}", "possible"),
        ("limits: {nvidia.com/gpu: '8'}", "likely"),
        ("limits: {nvidia.com/gpu: $GPUS}", "possible"),
        ("limits: {nvidia.com/mig-1g.5gb: 1}", "possible"),
        ("limits: {gpu.intel.com/i915: 1}", "possible"),
        ("requests: {amd.com/gpu: 1}", "possible"),
    ],
)
def test_gpu_with_the_default(check, pasted, resources, confidence):
    line = containers(f"resources: {{{resources}}}") + f"  # <- too-small {confidence}"
    [found] = check(pod(line, "volumes: [{name: shm, configMap: {name: a}}]"))
    assert pasted(found) == {
        "volumes": [{"name": "shm-2", "emptyDir": {"medium": "Memory", "sizeLimit": "2Gi"}}],
        "volumeMounts": [{"name": "shm-2", "mountPath": "/dev/shm"}],
    }


@pytest.mark.parametrize(
    "lines",
    [
        [containers(GPU, MOUNT), MEMORY],
        [containers(GPU, MOUNT), MEMORY, "hostIPC: true"],
        [containers(GPU), "hostIPC: true"],
        [containers(GPU, MOUNT), "volumes: [{name: shm, hostPath: {path: /dev/shm}}]"],
        [containers(MOUNT), "volumes: [{name: shm, emptyDir: {medium: HugePages-2Mi}}]"],
        [containers("resources: {limits: {nvidia.com/gpu: 0, nvidia.com/hostdev: 1}}")],
        [containers(), "volumes: [{name: keys, emptyDir: {medium: Memory, sizeLimit: 1Mi}}]"],
        [containers("volumeMounts: [{name: shm, mountPath: /run/ring}]"), MEMORY],
        [containers("volumeMounts: [{name: shm, mountPath: /tmp}]"), "volumes: [{name: shm}]"],
        [f"containers: [{container(GPU, MOUNT)}, {container(name='logs')}]", MEMORY],
        [f"containers: [{{name: patched, {GPU}}}, {{name: too, {MOUNT}}}]"],
    ],
)
def test_correct_pods(check, lines):
    assert check(pod(*lines)) == []


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ([containers(GPU), MEMORY + "MARK"], "no container mounts it"),
        ([containers(MOUNT.replace("dev/shm", "dev/shmem")) + "MARK", MEMORY], "on /dev/shmem"),
        ([containers(), f"initContainers: [{container(MOUNT, name='a')}]MARK", MEMORY], "only an"),
    ],
)
def test_volume_that_never_reaches_dev_shm(check, pasted, lines, words):
    [found] = check(pod(*lines).replace("MARK", "  # <- setting-ignored likely"))
    assert words in found.evidence
    assert pasted(found) == yaml.safe_load(MOUNT)


def test_volume_in_the_wrong_container(check, pasted):
    both = f"containers: [{container(MOUNT, name='logs')}, {container(GPU)}]"
    [found] = check(pod(f"{both}  # <- too-small likely", MEMORY))
    assert "only in container logs" in found.evidence
    assert found.fix.startswith("In container main, ")
    assert pasted(found) == yaml.safe_load(MOUNT)


def test_init_container_with_a_gpu(check):
    init = f"initContainers: [{container(GPU, name='warm')}]  # <- too-small possible"
    assert "container warm" in check(pod(containers(), init))[0].evidence


def test_mount_that_names_no_volume(check, pasted):
    line = containers(MOUNT) + "  # <- unavailable certain"
    assert pasted(check(pod(line))[0])["volumes"][0]["name"] == "shm"
    [found] = check(pod(line, MEMORY.replace("shm", "dshm")))
    assert pasted(found) == {"volumeMounts": [{"name": "dshm", "mountPath": "/dev/shm"}]}


def test_read_only_mount(check):
    mount = MOUNT.replace("}", ", readOnly: true}")
    assert len(check(pod(containers(mount, GPU) + "  # <- unavailable likely", MEMORY))) == 1


def test_dockers_setting_carried_over(check, pasted):
    [found] = check(pod(containers("shm_size: 8g", GPU) + "  # <- setting-ignored certain"))
    assert pasted(found)["volumes"][0]["emptyDir"]["sizeLimit"] == "8Gi"


def test_what_operators_and_runtimes_supply(check):
    text = f"""
        apiVersion: ray.io/v1
        kind: RayCluster
        spec: {{headGroupSpec: {{template: {{spec: {{{containers(GPU)}}}}}}}}}
        ---
        ---
        apiVersion: serving.kserve.io/v1beta1
        kind: InferenceService
        spec: {{predictor: {{model: {{runtime: huggingface, {GPU}}}}}}}
        ---
        apiVersion: v1
        kind: Pod
        metadata: {{annotations: {{io.kubernetes.cri-o.ShmSize: 4Gi}}}}
        spec: {{{containers(GPU)}}}
        ---
        apiVersion: apps/v1
        kind: StatefulSet
        spec:
          template: {{spec: {{{containers(MOUNT)}}}}}
          volumeClaimTemplates: [{{metadata: {{name: shm}}, spec: {{}}}}]
    """
    assert check(text) == []


def test_volumes_further_out_than_the_container(check):
    findings = check(f"""
        apiVersion: argoproj.io/v1alpha1
        kind: Workflow
        metadata: {{generateName: train-}}
        spec:
          {MEMORY}
          templates:
            - {{name: good, container: {{image: app, {GPU}, {MOUNT}}}}}
            - {{name: bad, script: {{image: app, {GPU}}}}}  # <- too-small possible
            - name: several
              containerSet: {{{MOUNT}, {containers(GPU)}}}
        ---
        apiVersion: serving.kserve.io/v1beta1
        kind: InferenceService
        spec:
          predictor:
            model: {{{MOUNT}, {limit("1Gi")}}}
            {sized("2Gi")}  # <- memory-limit likely
    """)
    assert len(findings) == 2


@pytest.mark.parametrize("volume", [NO_SIZE, sized("0"), sized("128Mi")])
@pytest.mark.parametrize("of_pod", [False, True])
def test_volume_that_can_take_the_whole_limit(check, volume, of_pod):
    lines = [containers(MOUNT), limit("128Mi")] if of_pod else [containers(MOUNT, limit("128Mi"))]
    [found] = check(pod(*lines, f"{volume}  # <- memory-limit possible"))
    assert "OOM-killed" in found.evidence


@pytest.mark.parametrize("volume", [NO_SIZE, sized("0")])
def test_volume_that_can_take_the_nodes_memory(check, pasted, volume):
    [found] = check(pod(containers(MOUNT), f"{volume}  # <- memory-limit possible"))
    assert "all of the node's memory" in found.evidence
    assert "must exceed the job's use" in found.fix
    assert pasted(found) == yaml.safe_load(sized("2Gi"))


@pytest.mark.parametrize("image", ["vllm/vllm-openai", "rayproject/ray"])
def test_no_program_is_excused_from_a_size_under_an_ample_limit(check, image):
    server = containers(MOUNT, limit("32Gi")).replace("image: app", f"image: {image}")
    assert len(check(pod(server, f"{NO_SIZE}  # <- memory-limit possible"))) == 1


@pytest.mark.parametrize(
    ("resources", "confidence"),
    [
        ("limits: {google.com/tpu: 8}", "possible"),
        ("limits: {habana.ai/gaudi: 8}", "likely"),
        ("limits: {aws.amazon.com/neuron: 16}", "likely"),
        ("limits: {aws.amazon.com/neuroncore: 2}", "possible"),
        ("limits: {huawei.com/Ascend910: 1}", "possible"),
        ("limits: {aliyun.com/gpu-mem: 16}", "possible"),
        ("claims: [{name: gpus}]", "possible"),
    ],
)
def test_other_accelerators_and_claims(check, resources, confidence):
    line = containers(f"resources: {{{resources}}}") + f"  # <- too-small {confidence}"
    assert len(check(pod(line))) == 1


@pytest.mark.parametrize(
    "settings",
    [
        "resources: {claims: [{name: rdma-nic}]}",
        "resources: {limits: {vpc.amazonaws.com/efa: 4}}",
        "resources: {limits: {google.com/tpu: 4}}, command: [python, -c, import jax]",
        f"{GPU}, command: [nvidia-smi, -L]",
    ],
)
def test_devices_that_need_no_shared_memory(check, settings):
    assert check(pod(containers(settings))) == []


def test_postgres_in_a_cluster_is_a_guess_and_its_clients_are_not(check):
    findings = check(f"""
        apiVersion: v1
        kind: Pod
        spec:
          initContainers: [{{name: wait, image: postgres, {limit("1Gi")}}}]
          containers:
            - {{name: db, image: "postgres:17"}}  # <- too-small possible
            - {{name: dump, image: "postgres:17", command: [pg_dump]}}
            - {{name: metrics, image: prometheuscommunity/postgres-exporter}}
    """)
    assert len(findings) == 1


TRAIN_JOB = """
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
spec:
  runtimeRef: {name: torch}
  trainer: {resourcesPerNode: {limits: {nvidia.com/gpu: 8}}}"""
INFERENCE_SERVICE = f"""
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
spec:
  predictor:
    model: {{runtime: torch, {GPU}}}"""


@pytest.mark.parametrize(
    ("job", "kind"), [(TRAIN_JOB, "TrainingRuntime"), (INFERENCE_SERVICE, "ServingRuntime")]
)
def test_pod_that_is_built_from_a_runtime(check, job, kind):
    [found] = check(f"{job}  # <- too-small possible")
    assert "unless the runtime torch mounts" in found.evidence
    runtime = pod(containers(MOUNT), MEMORY).replace("Pod", kind).replace("train}", "torch}")
    assert check({"job.yaml": job, "runtime.yaml": runtime}) == []


def test_train_job_that_mounts_its_own_volume(check):
    patch = f"\n  podTemplateOverrides: [{{spec: {{containers: [{{name: node, {MOUNT}}}], %s}}}}]"
    assert check(TRAIN_JOB + patch % MEMORY) == []
    on_disk = patch % "volumes: [{name: shm, emptyDir: {}}]" + "  # <- setting-ignored certain"
    assert len(check(TRAIN_JOB + on_disk)) == 1


def test_kuberay_mounts_nothing_if_the_object_store_is_elsewhere(check):
    findings = check(f"""
        apiVersion: ray.io/v1
        kind: RayCluster
        spec:
          headGroupSpec:
            rayStartParams: {{plasma-directory: /tmp}}
            template: {{spec: {{{containers(GPU)}}}}}  # <- too-small possible
          workerGroupSpecs: [{{rayStartParams: {{}}, template: {{spec: {{{containers(GPU)}}}}}}}]
    """)
    assert len(findings) == 1
