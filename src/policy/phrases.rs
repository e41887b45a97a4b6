//! Failures of connectors and TLS libraries, which only their text tells apart.
//!
//! If a library rewords one, we only retry in vain and describe it less exactly.

use crate::error::{DynError, chain};

pub(super) struct Phrase {
    /// As rustls, OpenSSL, hyper-util, reqwest or tonic writes it, in lower-case letters alone.
    spellings: &'static [&'static str],
    /// What we print. The library's own text may sit beside a secret.
    pub(super) meaning: &'static str,
    pub(super) transient: bool,
}

const fn permanent(meaning: &'static str, spellings: &'static [&'static str]) -> Phrase {
    Phrase { spellings, meaning, transient: false }
}

const fn transient(meaning: &'static str, spellings: &'static [&'static str]) -> Phrase {
    Phrase { spellings, meaning, transient: true }
}

/// The first match wins.
const PHRASES: &[Phrase] = &[
    transient("the host's name could not be resolved", &["dnserror"]),
    permanent(
        "the client does not support the URL's scheme",
        &["schemeisnothttp", "unsupportedscheme", "missingscheme", "httpswithouttlsenabled"],
    ),
    permanent("the URL is invalid", &["invalidurl", "invaliddnsname"]),
    permanent(
        "the proxy rejected the credentials",
        &[
            "proxyauthorizationrequired",
            "proxyauthenticationrequired",
            "credentialsnotaccepted",
            "doesnotsupportuserpassauthentication",
        ],
    ),
    transient("the proxy did not open a tunnel", &["tunnelerrorunsuccessful"]),
    permanent(
        "the server's certificate has an unknown issuer",
        &["certificateunknownissuer", "unabletogetlocalissuer", "selfsignedcertificate"],
    ),
    permanent(
        "the server's certificate has expired",
        &["peercertificateexpired", "peercertificatecertificateexpired", "certificatehasexpired"],
    ),
    permanent(
        "the server's certificate is for another name",
        &["notvalidforname", "hostnamemismatch", "ipaddressmismatch"],
    ),
    permanent(
        "the server's certificate is invalid",
        &[
            "invalidpeercertificate",
            "certificateverifyfailed",
            "certificatewasnottrusted",
            "certificatewhichisnottrusted",
        ],
    ),
    permanent(
        "the server rejected the client's certificate",
        &[
            "alertcertificate",
            "alertbadcertificate",
            "alertunsupportedcertificate",
            "alertunknownca",
            "alertaccessdenied",
            "alertdecrypterror",
        ],
    ),
    permanent(
        "the server's TLS settings and the client's do not match",
        &[
            "alerthandshakefailure",
            "alertprotocolversion",
            "alertinsufficientsecurity",
            "alertnoapplicationprotocol",
            "alertunrecognisedname",
            "unrecognizedname",
            "peerisincompatible",
            "supportanyknownprotocol",
            "unsupportedprotocol",
        ],
    ),
    permanent("the server does not speak TLS", &["invalidcontenttype", "wrongversionnumber"]),
    transient("a TLS record was damaged", &["cannotdecryptpeer", "badrecordmac", "corruptmessage"]),
    transient("the TLS handshake was cut", &["tlshandshakeeof"]),
    transient("the server sent a TLS alert", &["receivedfatalalert", "alertinternalerror"]),
];

/// The phrase that one of the error's sources holds.
pub(super) fn find(error: &DynError) -> Option<&'static Phrase> {
    let mut text: String = chain(error).skip(1).map(ToString::to_string).collect();
    text.retain(|c| c.is_ascii_alphabetic());
    text.make_ascii_lowercase();
    PHRASES.iter().find(|phrase| phrase.spellings.iter().any(|spelling| text.contains(spelling)))
}
