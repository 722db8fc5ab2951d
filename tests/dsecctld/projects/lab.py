"""Sets up projects, members and tokens on a rig. A token's text is its user's name, or as given."""

import hashlib

from dsec import api


async def create(rig, project, token="", **terms):
    await rig.call(api.CREATE_PROJECT, project=project, token=token, **terms)


async def change(rig, project, token="", **terms):
    await rig.call(api.SET_PROJECT, project=project, token=token, **terms)


async def enrol(rig, project, user, role="member", **options):
    await rig.call(api.SET_MEMBERS, project=project, users=(user,), role=role, **options)


async def issue(rig, secret, **fields):
    sha256 = hashlib.sha256(secret.encode()).hexdigest()
    return await rig.call(api.ISSUE_TOKEN, sha256=sha256, **fields)


async def listed(rig, token=""):
    return {info.name: info for info in await rig.call(api.PROJECTS, token=token)}


async def found_lab(rig, **terms):
    """ada manages lab. bob is in lab/build, eve in lab/solve, and zoe in no project."""
    await create(rig, "lab", **terms)
    for user in ("ada", "bob", "eve", "zoe"):
        await issue(rig, user, user=user)
    await enrol(rig, "lab", "ada", "manager")
    for project, user in (("lab/build", "bob"), ("lab/solve", "eve")):
        await create(rig, project, "ada")
        await enrol(rig, project, user, token="ada")
