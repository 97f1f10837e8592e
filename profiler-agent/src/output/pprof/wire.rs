//! Protobuf's framing, for the samples. They are most of a profile, and generated code would
//! allocate three times for each.

use anyhow::{Context, Result, bail};
use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};

/// The field numbers of `Profile.sample`, and of a sample's parts.
pub const SAMPLE: u32 = 2;
pub const LOCATIONS: u32 = 1;
pub const VALUES: u32 = 2;
pub const LABEL: u32 = 3;

/// Appends a field of bytes, or an encoded message.
pub fn put(field: u32, bytes: &[u8], out: &mut Vec<u8>) {
    encode_key(field, WireType::LengthDelimited, out);
    encode_varint(bytes.len() as u64, out);
    out.extend_from_slice(bytes);
}

/// Takes the next field from `bytes`. The content of a number is its varint.
pub fn field<'a>(bytes: &mut &'a [u8]) -> Result<(u32, &'a [u8])> {
    let (field, kind) = decode_key(bytes)?;
    let len = match kind {
        WireType::LengthDelimited => decode_varint(bytes)? as usize,
        WireType::Varint => 1 + bytes.iter().take_while(|&&byte| byte >= 0x80).count(),
        _ => bail!("field {field} is of a kind that pprof does not have"),
    };
    let content = bytes.split_off(..len).context("it ends within a field")?;
    Ok((field, content))
}

/// The numbers of a packed field.
pub fn numbers(mut bytes: &[u8]) -> impl Iterator<Item = Result<u64>> {
    std::iter::from_fn(move || {
        // Nearly all have one or two bytes.
        let (number, rest) = match *bytes {
            [] => return None,
            [low @ ..0x80, ref rest @ ..] => (u64::from(low), rest),
            [low, high @ ..0x80, ref rest @ ..] => {
                (u64::from(low & 0x7f) | u64::from(high) << 7, rest)
            }
            _ => match decode_varint(&mut bytes) {
                Ok(number) => (number, bytes),
                Err(error) => {
                    bytes = &[];
                    return Some(Err(error.into()));
                }
            },
        };
        bytes = rest;
        Some(Ok(number))
    })
}
