"""The stand-in's answers to `wandb.Api`, from what it was sent. Its last artifact stands for any that is asked for."""

import json
from urllib.parse import quote

_WHEN = "2026-01-01T00:00:00"
_ONE_PAGE = {"__typename": "PageInfo", "endCursor": None, "hasNextPage": False}


def answer(server, operation, given, project):
    def url(name):
        return f"{server.url}/download/{quote(name)}"

    def page(nodes):
        return {"edges": [{"node": node, "cursor": "c"} for node in nodes], "pageInfo": _ONE_PAGE}

    def artifact_files():
        names = (name for name in server.files if name.startswith("artifact/"))
        return page({"name": name.partition("/")[2], "directUrl": url(name)} for name in names if ".table." not in name)

    name, project = given.get("name"), {**project, "internalId": "p"}
    match operation:
        case "Run":
            config = [call["config"] for call in server.calls["UpsertBucket"] if call.get("config")][-1]
            run = {"id": name, "name": name, "displayName": name, "state": "finished", "projectId": 1, "config": config}
            return {"project": {"run": {**run, "summaryMetrics": server.summaries[name], "systemMetrics": "{}"}}}
        case "RunFullHistory":
            return {"project": {"run": {"history": [json.dumps(row) for row in server.rows(name)]}}}
        case "RunFiles":
            files = [
                {"id": own, "name": own, "url": url(own), "directUrl": url(own), "sizeBytes": len(server.files[own])}
                for own in given["fileNames"]
            ]
            return {"project": {**project, "run": {"fileCount": len(files), "files": page(files)}}}
        case "ArtifactMembershipByName" if server.artifacts("model"):
            collection = {"__typename": "ArtifactSequence", "name": name.partition(":")[0], "project": project}
            artifact = {
                "__typename": "Artifact", "id": "model", "artifactSequence": collection, "versionIndex": 0,
                "artifactType": {"name": "model"}, "description": None, "metadata": "{}", "ttlDurationSeconds": 0,
                "ttlIsInherited": True, "tags": [], "historyStep": 0, "state": "COMMITTED", "size": 1, "digest": "d",
                "commitHash": "c", "fileCount": 2, "createdAt": _WHEN, "updatedAt": _WHEN,
            }  # fmt: skip
            membership = {
                "__typename": "ArtifactCollectionMembership", "id": "m", "versionIndex": 0, "createdAt": _WHEN,
                "aliases": [], "artifactCollection": collection, "artifact": artifact,
            }  # fmt: skip
            return {"project": {"artifactCollectionMembership": membership}}
        case "FetchArtifactManifest" | "ArtifactManifest":
            own = next(key for key, body in server.files.items() if key.startswith("manifest") and b'.pt"' in body)
            return {"artifact": {"currentManifest": {"file": {"directUrl": url(own)}}}}
        case "GetArtifactMembershipFileUrls":
            collection = {"__typename": "ArtifactSequence", "artifactMembership": {"files": artifact_files()}}
            return {"project": {"artifactCollection": collection}}
    return {"project": None}
