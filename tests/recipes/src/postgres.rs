//! Connects to a PostgreSQL server that may still be starting up.

use std::{error::Error as _, io};

use tokio_postgres::{Client, Config, Error, NoTls, error::SqlState};
use tower_http_retry::{OperationError, RetryLayer};

/// A wrong password or a missing database fails at once.
pub async fn connect(retry: &RetryLayer, config: &Config) -> Result<Client, OperationError<Error>> {
    // Connecting changes nothing, so an attempt that timed out is safe to repeat too.
    let retrier = retry.retrier().retry_timeouts();
    let (client, connection) = retrier.run(|| config.connect(NoTls), is_transient).await?;
    tokio::spawn(connection);
    Ok(client)
}

fn is_transient(error: &Error) -> bool {
    match error.code() {
        Some(code) => [SqlState::CANNOT_CONNECT_NOW, SqlState::TOO_MANY_CONNECTIONS].contains(code),
        None => error.is_closed() || error.source().is_some_and(|source| source.is::<io::Error>()),
    }
}
