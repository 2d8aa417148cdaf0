"""The `push` and `submit` workflows."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ftu.errors import InputError
from ftu.kaggle.bundle import Bundle, lock_directory
from ftu.kaggle.client import KaggleClient, RequestRejectedError, poll_until_done
from ftu.kaggle.kernel.jobs import NO_GPU_MESSAGE
from ftu.kaggle.leaderboard import build_leaderboard_entry, record_leaderboard_entry
from ftu.kaggle.outputs import check_output
from ftu.kaggle.push_state import Attempt
from ftu.kaggle.rehearsal import Rehearsal, rehearse_bundle
from ftu.kaggle.session import KERNEL_HOURS, Session
from ftu.submission.leaderboard import LeaderboardEntry

LISTING_DELAY_SECONDS = 120.0  # how long a submission is given to show up in Kaggle's list


def push_bundle(
    directory: Path,
    on_rehearsal: Callable[[Rehearsal], None],
    *,
    trust: bool = False,
    allow_cpu: bool = False,
) -> Session:
    """Rehearse, upload, run, and check the visible run's output. Spends no submission."""
    bundle = Bundle.open(directory)
    with lock_directory(directory):
        bundle.verify(trust=trust)
        session = Session(KaggleClient(bundle.manifest.job.competition), bundle)
        if session.push_state.output_checked:
            return session
        if not session.push_state.kernel_version:
            on_rehearsal(rehearse_bundle(bundle, trust=trust))
        version = session.run_kernel()
        try:
            devices = check_output(session.output, bundle.manifest.job.competition).devices
            if not allow_cpu and not any(device.startswith("cuda") for device in devices):
                raise InputError(f"{NO_GPU_MESSAGE}. If the CPU is enough, pass --allow-cpu")
        except InputError as error:
            session.push_state.mark_consumed(version)
            raise session.create_failure_error(str(error)) from error
        session.push_state.update(output_checked=True)
    return session


def submit_bundle(directory: Path, message: str, *, again: bool = False) -> LeaderboardEntry:
    """Submit the pushed version and wait for its score. Only a failed one is sent `again`."""
    bundle = Bundle.open(directory)
    with lock_directory(directory):
        session = Session(KaggleClient(bundle.manifest.job.competition), bundle)
        push_state = session.push_state
        if not (push_state.output_checked and push_state.kernel_version):
            raise InputError(f"{directory} has not passed `ftu kaggle push` since it was bundled")
        if again and push_state.submission_failed:
            push_state.update(attempt=None, submission_ref=None, submission_failed=False)
        if not (ref := push_state.submission_ref):
            ref = _find_unacknowledged_submission(session) or _send_submission(
                session, push_state.kernel_version, message
            )
            push_state.update(submission_ref=ref)

        def poll_submission() -> Any | None:
            submission = session.kaggle.get_submission(ref)
            return None if submission.status.name == "PENDING" else submission

        if not (submission := poll_until_done(poll_submission, KERNEL_HOURS)):
            raise InputError(
                f"submission {ref} has no score yet; run the command again to resume polling"
            )
        # A hidden run that crashed is COMPLETE too.
        cause = (submission.error_description or "").strip()
        has_score = submission.public_score or submission.private_score
        if cause or not has_score or submission.status.name != "COMPLETE":
            push_state.update(submission_failed=True)
            raise InputError(
                f"submission {ref} failed on Kaggle: "
                f"{cause or 'no score and no error description'}\n"
                "Fix the cause, then bundle and push; or, to spend another submission on the same "
                "kernel, pass --again"
            )
        entry = build_leaderboard_entry(
            bundle,
            ref=ref,
            kernel=f"{session.kaggle.user}/{session.slug}/{push_state.kernel_version}",
            message=push_state.attempt.message if push_state.attempt else message,
            public=submission.public_score or None,
            private=submission.private_score or None,
        )
        record_leaderboard_entry(entry, bundle)
    return entry


def _find_unacknowledged_submission(session: Session) -> int | None:
    """Return the ref of a submission whose response was lost, if Kaggle lists it."""
    if not (attempt := session.push_state.attempt):
        return None

    def poll_submission_list() -> int | None:
        new_submissions = [
            submission
            for submission in session.kaggle.list_submissions()
            if submission.ref not in attempt.earlier_refs
        ]
        refs = (
            submission.ref
            for submission in new_submissions
            if (submission.description or "").strip() == attempt.message
        )
        return min(refs, default=None)

    return poll_until_done(
        poll_submission_list, hours=(attempt.time + LISTING_DELAY_SECONDS - time.time()) / 3600
    )


def _send_submission(session: Session, version: int, message: str) -> int:
    existing_refs = [submission.ref for submission in session.kaggle.list_submissions()]
    attempt = Attempt(message=message.strip(), time=time.time(), earlier_refs=existing_refs)
    session.push_state.update(attempt=attempt)
    try:
        return session.kaggle.submit(session.slug, version, attempt.message)
    except RequestRejectedError:
        session.push_state.update(attempt=None)
        raise
