//! Finds the first event with content in a `text/event-stream`, without changing its bytes.

/// What the vendors send before an answer has begun.
const OPENERS: [&[u8]; 5] =
    [b"ping", b"message_start", b"response.created", b"response.queued", b"response.in_progress"];
const ERRORS: [&[u8]; 2] = [b"error", b"response.failed"];
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum FirstEvent {
    Content,
    Error,
}

#[derive(Default)]
pub(super) struct Scanner {
    scanned: usize,
    line_start: usize,
    /// The fields of the event so far.
    name: Vec<u8>,
    data: Vec<u8>,
}

impl Scanner {
    /// `stream` is all that has come so far. Only what is new in it is looked at.
    pub(super) fn scan(&mut self, stream: &[u8]) -> Option<FirstEvent> {
        while let Some(len) = stream[self.scanned..].iter().position(|byte| b"\r\n".contains(byte))
        {
            let (start, end) = (self.line_start, self.scanned + len);
            (self.line_start, self.scanned) = (end + 1, end + 1);
            // A CR ends its line at once, since the LF may be in the next frame or never come.
            if stream[..=end].ends_with(b"\r\n") {
                continue;
            }
            let line = &stream[start..end];
            let line = line.strip_prefix(BYTE_ORDER_MARK).filter(|_| start == 0).unwrap_or(line);
            let mut parts = line.splitn(2, |&byte| byte == b':');
            match (parts.next(), parts.next().unwrap_or_default().trim_ascii()) {
                _ if line.is_empty() => match self.end_event() {
                    None => {}
                    first => return first,
                },
                (Some(b"event"), name) => name.clone_into(&mut self.name),
                (Some(b"data"), data) => self.data.extend_from_slice(data),
                _ => {}
            }
        }
        self.scanned = stream.len();
        None
    }

    fn end_event(&mut self) -> Option<FirstEvent> {
        let (name, data) = (std::mem::take(&mut self.name), std::mem::take(&mut self.data));
        let text =
            |key| json_field(&data, key)?.strip_prefix(b"\"")?.split(|&byte| byte == b'"').next();
        // Some vendors name an event only within its data.
        let names = [Some(&name[..]), text("type"), text("object")];
        let is_one_of = |known: &[&[u8]]| names.iter().flatten().any(|name| known.contains(name));
        let has_error = json_field(&data, "error").is_some_and(|error| error.starts_with(b"{"))
            || text("error").is_some_and(|message| !message.is_empty());
        if has_error || is_one_of(&ERRORS) {
            return Some(FirstEvent::Error);
        }
        (!data.is_empty() && !is_one_of(&OPENERS)).then_some(FirstEvent::Content)
    }
}

/// What follows `key` at the top level of a JSON object. A parser would put serde in every build.
fn json_field<'a>(json: &'a [u8], key: &str) -> Option<&'a [u8]> {
    let (mut rest, mut depth) = (json.strip_prefix(b"{")?, 0usize);
    loop {
        let byte;
        (byte, rest) = rest.split_first()?;
        match byte {
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth = depth.checked_sub(1)?,
            b'"' => {
                let mut is_escaped = false;
                let len = rest.iter().position(|&byte| {
                    let is_end = byte == b'"' && !is_escaped;
                    is_escaped = byte == b'\\' && !is_escaped;
                    is_end
                })?;
                let is_key = depth == 0 && &rest[..len] == key.as_bytes();
                rest = rest[len + 1..].trim_ascii_start();
                if is_key && let Some(value) = rest.strip_prefix(b":") {
                    return Some(value.trim_ascii_start());
                }
            }
            _ => {}
        }
    }
}
