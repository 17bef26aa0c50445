"""Every kind of problem, with what an operator should do about it."""

from enum import Enum


class Kind(Enum):
    """The name is the public `kind`, and the value is the remedy."""

    # Redis cannot be written. Only the replica that sees one of these can report it.
    redis_unreachable = "Check that Redis runs and can be reached from here."
    redis_read_only = "Point --redis at the primary, or use a redis+sentinel:// address."
    redis_full = "Raise Redis's maxmemory, or lower --max-backlog or --output-budget."
    disk_full = "Free space on the disk that holds Redis's data."
    redis_refuses = "See Redis's log, and the rights of its user."

    # Scoring is held up.
    worker_failing = "See the service's log for the error."
    falling_behind = "Add replicas and partitions, or send fewer records."
    scoring_paused = "Restart the group's consumer, or run `latentwatch groups --remove NAME`."
    group_stalled = (
        "Scoring pauses when its entries fill the output budget. Restart its consumer, or run "
        "`latentwatch groups --remove NAME`."
    )
    stray_records = "Have each producer write to partition crc32(asset) % partitions."

    # Input was refused or dropped.
    requests_refused = "The sender must retry them; the other problems say what to mend."
    requests_invalid = "Correct the sender; the reply to each request names the cause."
    connections_dropped = "Check for a stalled sender, or for one that opens too many connections."
    records_rejected = "Correct the sender; the reply lists each under `rejected`."
    dead_letters = "List them with `latentwatch dead-letters`, and correct the producer."
    dead_letters_trimmed = "Correct the producer at once, or raise --output-budget."
    records_lost = "Stop whatever trims or deletes the input stream, such as XADD with MAXLEN."
    times_unreadable = "Send ISO 8601 or Unix time."
    times_out_of_order = "Check the sender's clock, and send each asset's records oldest first."

    # Assets are not fully watched.
    assets_unwatched = "Serve with more --partitions, or check that asset names do not change."
    assets_evicted = "If they are still in use, serve with more --partitions."
    feed_rate = "Send at the rate of the training data, or retrain at this rate."
    feed_precision = "Small faults in them may pass. Send more digits, or retrain on such readings."
    watching_interrupted = "Check that the senders have sent what they held back."
    state_lost = "Incidents whose state is gone are closed, and open again if the fault lasts."
    settings_restored = "Check Redis's persistence: records and history may be lost."
    redis_repaired = "If the disk had confirmed those writes, send the last records again."
    model_misfit = "Unless the whole plant is at fault, retrain with `latentwatch retrain`."
    shadow_failing = "Remove it with `latentwatch model drop`."

    # Output did not reach its reader.
    output_trimmed = "Raise --output-budget, or read through a consumer group."
    reader_gap = "Read more often or through a consumer group, or raise --output-budget."
    webhook_failing = "Check the receiver. The entries are kept and sent again."
    webhook_dropped = "Read the missed entries from /v1/incidents, and check the receiver."


LOCAL = {
    Kind.redis_unreachable,
    Kind.redis_read_only,
    Kind.redis_full,
    Kind.disk_full,
    Kind.redis_refuses,
}
